from imports import assert_imports

assert_imports("pandas", "numpy.dtype size changed")
