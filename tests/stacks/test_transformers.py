"""distilgpt2 as the body of a loop over chunks of text, with its key-value cache in the state."""

import copy

import pytest
import torch
import torch.nn.functional as F

import checkpointing

from ..oracle import scan_matches

pytestmark = pytest.mark.ecosystem

NAME = "distilbert/distilgpt2"
TEXT = "A long loop keeps few of its states, and backward works the others out again from those."
CHUNKS, CHUNK = 4, 3


@pytest.fixture(scope="module")
def pretrained():
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float64)
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(NAME)(TEXT).input_ids)
    return model, ids.unfold(0, CHUNK + 1, CHUNK)[:CHUNKS, None]  # each with the next token


@pytest.fixture
def model(pretrained):
    """Frozen, with dropout on."""
    return pretrained[0].train().requires_grad_(False)


@pytest.fixture
def chunks(pretrained):
    return pretrained[1]


def soft_prompt(model):
    return model.transformer.wte.weight[1000:1002][None].detach().clone().requires_grad_()


def read(model, chunk, cache, prefix=None):
    embedded = model.transformer.wte(chunk[:, :-1])
    if prefix is not None:
        embedded = torch.cat([prefix, embedded], 1)
    out = model(inputs_embeds=embedded, past_key_values=cache, logits_to_keep=CHUNK)
    return out.past_key_values, F.cross_entropy(out.logits[0], chunk[0, 1:])


def contents(cache):
    return [(layer.keys.detach(), layer.values.detach()) for layer in cache.layers]


def test_a_soft_prompt_is_tuned_through_the_cache(model, chunks):
    def scenario(scan):
        prompt, seen = soft_prompt(model), []
        optimiser = torch.optim.SGD([prompt], lr=0.01)
        for _ in range(2):
            optimiser.zero_grad()
            cache = model.transformer(inputs_embeds=prompt).past_key_values
            cache, losses = scan(lambda cache, chunk: read(model, chunk, cache), cache, chunks)
            losses.mean().backward()
            optimiser.step()
            seen.append((losses.detach(), prompt.grad, contents(cache)))
        return seen

    scan_matches(scenario, block_size=2)


@pytest.mark.parametrize("configured", [False, True], ids=["no_layers", "empty_layers"])
def test_a_cache_that_starts_empty(model, chunks, configured):
    from transformers import DynamicCache

    def scenario(scan):
        def step(cache, chunk):
            return read(model, chunk, cache, None if cache.get_seq_length() else prompt)

        prompt, weight = soft_prompt(model), model.transformer.h[0].ln_1.weight.requires_grad_()
        empty = DynamicCache(config=model.config if configured else None)
        cache, losses = scan(step, empty, chunks)
        slopes = torch.autograd.grad(losses.mean(), [prompt, weight])
        return losses.detach(), slopes, contents(empty), cache is empty

    scan_matches(scenario, checkpoints=2)


def test_a_memory_in_the_state_with_the_models_own_checkpointing(model, chunks):
    def step(memory, chunk):
        embedded = torch.cat([memory, model.transformer.wte(chunk), memory], 1)
        hidden = model.transformer(inputs_embeds=embedded, use_cache=False).last_hidden_state
        return 0.02 * hidden[:, -2:], hidden[:, 2:-2].square().mean()

    def scenario(scan):
        prompt, weight = soft_prompt(model), model.transformer.h[0].ln_1.weight.requires_grad_()
        return torch.autograd.grad(scan(step, prompt, chunks)[1].mean(), [prompt, weight])

    model = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    scan_matches(scenario, block_size=2)


def test_a_cache_outside_the_state_is_refused(model, chunks):
    cache = model.transformer(inputs_embeds=soft_prompt(model)).past_key_values
    with pytest.raises(checkpointing.CheckpointError, match="in the state"):
        step = lambda _, chunk: (None, read(model, chunk, cache)[1])
        checkpointing.scan(step, None, chunks, block_size=2)[1].mean().backward()
