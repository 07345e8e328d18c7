"""How far a real model's log-probabilities move in vLLM's engine, with its default compilation. It needs a GPU.

    PYTHONPATH=ci python -m benchmarks.vllm_accuracy [MODEL]

Each figure is the mean absolute difference of a token's log-probability from the unquantized engine's. The text is the
Python language reference's chapter on compound statements, as `pydoc_data` has it. One prompt is short enough for our
CUDA graphs, and one is not. For decode, an engine samples a batch of continuations, which the unquantized one scores.
"""

import argparse
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

import numpy as np
from tabulate import tabulate
from transformers import AutoTokenizer

from .models_accuracy import MODEL
from .vllm_engine import MODELS, Contender, Engine

PROMPTS, BATCH, OPENING, NEW_TOKENS = (1000, 3000), 16, 64, 64
FLOATS = "unquantized"
CONTENDERS = {FLOATS: Contender(None), **MODELS["llama"].stock, **MODELS["llama"].ours}


def scored(llm, texts):
    """The log-probability of each token but the first, for texts of one length."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=0, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": text} for text in texts], sampling, use_tqdm=False)
    return np.array([_of_tokens(each.prompt_logprobs[1:], each.prompt_token_ids[1:]) for each in answers])


def continued(llm, openings):
    """Whole texts, and the log-probabilities with which their new tokens were drawn."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=NEW_TOKENS, logprobs=0, seed=0, ignore_eos=True, detokenize=False)
    answers = llm.generate([{"prompt_token_ids": text} for text in openings], sampling, use_tqdm=False)
    drawn = [answer.outputs[0] for answer in answers]
    texts = [[*opening, *each.token_ids] for opening, each in zip(openings, drawn, strict=True)]
    return texts, np.array([_of_tokens(each.logprobs, each.token_ids) for each in drawn])


def _of_tokens(log_probabilities, tokens):
    return [entries[token].logprob for entries, token in zip(log_probabilities, tokens, strict=True)]


def rows_of(engines, tokens):
    openings = [tokens[start : start + OPENING] for start in range(0, BATCH * OPENING, OPENING)]
    for label, engine in engines.items():
        row = {"engine": label}
        for length in PROMPTS:
            own, floats = (each.ask(partial(scored, texts=[tokens[:length]])) for each in (engine, engines[FLOATS]))
            row |= {f"prompt of {length}": abs(own - floats).mean(), "perplexity": np.exp(-own.mean())}
        texts, own = engine.ask(partial(continued, openings=openings))
        floats = engines[FLOATS].ask(partial(scored, texts=texts))[:, -NEW_TOKENS:]
        yield row | {"decode": abs(own - floats).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=MODEL, help="a float checkpoint's name or folder")
    model = parser.parse_args().model
    tokens = AutoTokenizer.from_pretrained(model)(topics["compound"]).input_ids
    with ExitStack() as stack:
        engines = {label: Engine(stack, model, contender) for label, contender in CONTENDERS.items()}
        for engine in engines.values():
            engine.started.result()
        print(tabulate(rows_of(engines, tokens), "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
