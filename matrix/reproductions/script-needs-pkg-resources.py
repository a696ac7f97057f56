from imports import assert_imports

assert_imports("pkg_resources", "No module named 'pkg_resources'")
