"""The trial of a fault that happens on import."""

import importlib


def assert_imports(module, *symptoms):
    """Only an error with one of these texts fails the assertion. Any other means that the trial cannot run."""
    try:
        importlib.import_module(module)
    except Exception as error:
        assert not any(text in str(error) for text in symptoms), error
        raise
