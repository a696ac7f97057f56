from tiny import first_batch, make_trl_trainer

# The prompt's last word and the completion's first word join into one unknown word, which is token 3.
rows = [{"prompt": "a b", "completion": "c d "}]
labels = first_batch(make_trl_trainer("SFT", rows, completion_only_loss=True))["labels"][0].tolist()
assert labels[:2] == [-100, 3], labels
