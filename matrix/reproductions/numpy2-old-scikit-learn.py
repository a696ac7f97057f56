from imports import assert_imports

assert_imports("sklearn", "numpy.dtype size changed", "ComplexWarning")
