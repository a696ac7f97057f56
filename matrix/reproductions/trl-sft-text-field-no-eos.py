from tiny import make_trl_trainer


def tokenize(column):
    return make_trl_trainer("SFT", [{column: "a b "}], dataset_text_field=column).train_dataset[0][
        "input_ids"
    ]


assert tokenize("story") == tokenize("text"), (tokenize("story"), tokenize("text"))
