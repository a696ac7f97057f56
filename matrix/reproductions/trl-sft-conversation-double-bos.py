from tiny import make_tokenizer, make_trl_trainer

rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
tokens = make_trl_trainer("SFT", rows, make_tokenizer(adds_bos=True)).train_dataset[0]["input_ids"]
assert tokens.count(1) == 1, tokens
