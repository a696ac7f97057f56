from imports import assert_imports

assert_imports("wandb", "`np.float_` was removed")
