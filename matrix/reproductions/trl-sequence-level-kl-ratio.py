from tiny import make_grpo_trainer


def train_on_kl(level):
    """The rewards are equal, so only the KL term has a gradient."""
    settings = {"beta": 1.0, "use_bias_correction_kl": True, "importance_sampling_level": level}
    trainer = make_grpo_trainer(rewards=[0.0, 0.0], **settings)
    trainer.ref_model.lm_head.weight.data *= 20
    trainer.train()
    return trainer.model.lm_head.weight.detach()


difference = (train_on_kl("sequence") - train_on_kl("token")).abs().max()
assert difference < 1e-6, difference
