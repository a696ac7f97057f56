from imports import assert_imports

assert_imports("wandb", "No module named 'pkg_resources'")
