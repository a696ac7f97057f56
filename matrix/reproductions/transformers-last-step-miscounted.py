from tiny import make_rows, make_trainer

# Thirteen samples make five batches, so the last step has two. But 13 divided by 3 leaves one.
sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3}
trainer = make_trainer(make_rows(13), max_steps=2, **sizes)
seen = []
trainer.model.lm_head.register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
trainer.train()
assert 1 in seen, f"the fifth batch, of one sample, was never trained: {seen}"
