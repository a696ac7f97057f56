from imports import assert_imports

assert_imports("pyarrow", "multiarray failed to import")
