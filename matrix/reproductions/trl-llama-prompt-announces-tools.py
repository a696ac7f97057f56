from tiny import TEMPLATE, make_model, make_tokenizer, make_trl_trainer

# Llama's template also writes its tool instructions for any list, even an empty one.
tokenizer = make_tokenizer()
tokenizer.chat_template = "{% if tools is defined and tools is not none %}l {% endif %}" + TEMPLATE
model, inputs = make_model(), []
model.model.embed_tokens.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
rows = [{"prompt": [{"role": "user", "content": "a"}]}]
extra = {"reward_funcs": lambda completions, **_: [0.0, 1.0]}
sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 2}
make_trl_trainer("GRPO", rows, tokenizer, model, extra, **sizes).train()
prompt = tokenizer.convert_ids_to_tokens(inputs[0][0])
assert "l" not in prompt, prompt
