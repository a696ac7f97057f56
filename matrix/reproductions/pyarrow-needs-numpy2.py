from imports import assert_imports

assert_imports("pyarrow", "NumPy")
