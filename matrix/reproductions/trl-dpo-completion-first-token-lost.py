from tiny import make_model, make_trl_trainer

# The prompt's last word joins the first word of each answer, and the token for that word must not be lost.
rows = [{"prompt": "a b", "chosen": "c d ", "rejected": "e f "}]
row = make_trl_trainer("DPO", rows, extra={"ref_model": make_model()}).train_dataset[0]
tokens = row.get("chosen_ids") or row["chosen_input_ids"]
assert len(tokens) == 3, tokens
