from tiny import make_grpo_trainer, measure_update

# In the first step every importance weight is 1, so a sensible upper bound changes nothing.
default = measure_update(make_grpo_trainer(loss_type="cispo"))
ratio = default / measure_update(make_grpo_trainer(loss_type="cispo", epsilon_high=5.0))
assert abs(ratio - 1) < 0.01, ratio
