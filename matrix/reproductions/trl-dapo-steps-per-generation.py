from tiny import make_trl_trainer

rewards = {"reward_funcs": lambda completions, **_: [0.0] * len(completions)}
settings = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 1}
trainer = make_trl_trainer("GRPO", [{"prompt": "a"}] * 8, extra=rewards, steps_per_generation=4, **settings)
score = trainer._generate_and_score_completions
# With an advantage of 1 for every token, the loss of a step is -1.
trainer._generate_and_score_completions = lambda inputs: (
    (out := score(inputs)) | {"advantages": out["advantages"] + 1}
)
loss = trainer.train().training_loss
assert abs(loss + 1) < 0.05, loss
