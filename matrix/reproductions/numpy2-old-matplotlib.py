from imports import assert_imports

assert_imports("matplotlib", "multiarray failed to import")
