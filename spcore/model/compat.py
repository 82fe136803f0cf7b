from spcore.compat.transformers import *  # noqa: F403
