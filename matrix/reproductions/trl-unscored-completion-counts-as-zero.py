from tiny import make_grpo_trainer, measure_update

update = measure_update(make_grpo_trainer(rewards=[None, 1.0], beta=0.0))
assert update == 0, f"a group with one reward moves the weights by {update}"
