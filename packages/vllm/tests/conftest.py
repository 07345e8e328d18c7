"""The tests in engine/ need vLLM, and so an environment of their own: `./dev test -s vllm` makes it and runs them."""

from importlib.util import find_spec

collect_ignore = [] if find_spec("vllm") else ["engine"]
