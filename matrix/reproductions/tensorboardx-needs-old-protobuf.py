from imports import assert_imports

assert_imports("tensorboardX", "Descriptors cannot")
