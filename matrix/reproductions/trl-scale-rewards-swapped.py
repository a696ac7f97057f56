from tiny import first_batch, make_grpo_trainer

trainer = make_grpo_trainer(rewards=[0.0, 100.0])
advantages = trainer._generate_and_score_completions(first_batch(trainer))["advantages"]
assert advantages.max() < 1, f"the advantages are not scaled: {advantages}"
