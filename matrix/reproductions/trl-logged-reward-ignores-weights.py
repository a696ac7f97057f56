from tiny import make_grpo_trainer

trainer = make_grpo_trainer(rewards=(0.0, 1.0), reward_weights=[4.0], logging_steps=1)
trainer.train()
logged = trainer.state.log_history[0]["reward"]
assert logged == 2.0, logged
