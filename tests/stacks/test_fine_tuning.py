"""Language models as people fine-tune them give the plain run's results in less memory."""

import warnings

import pytest
import torch

from benchmarks.measure import tensor_peak_of
from checkpointing import rematerialize

from .test_rematerialize import assert_saves

pytestmark = [pytest.mark.ecosystem, pytest.mark.filterwarnings("error:rematerialize")]


@pytest.fixture(autouse=True)
def single_precision():
    torch.set_default_dtype(torch.float32)


def with_lora(model, targets):
    import peft

    config = peft.LoraConfig(target_modules=targets, lora_dropout=0.05, init_lora_weights=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        return peft.get_peft_model(model, config).train()


def tiny(kind, **options):
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "num_hidden_layers": 12, "vocab_size": 200}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def job_of(model):
    tokens = torch.randint(200, (4, 128))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return lambda: model(input_ids=tokens, labels=tokens).loss, trained


def test_a_pretrained_model_with_lora_through_the_trainer(tmp_path):
    import transformers

    def train(change):
        transformers.set_seed(0)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(
            "distilbert/distilgpt2", pad_token_id=0, use_cache=False
        )
        model = change(with_lora(base, ["c_attn"]))
        rows = [{"input_ids": torch.randint(1, 5000, (96,)), "label": n % 2} for n in range(8)]
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            num_train_epochs=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
            label_names=["labels"],
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        peak = tensor_peak_of(trainer.train, "cpu")
        return [weight for weight in model.parameters() if weight.requires_grad], peak

    (expected, plain), (actual, peak) = train(lambda model: model), train(rematerialize)
    assert all(map(torch.equal, actual, expected))
    assert peak < 0.4 * plain


def test_a_lightning_module_needs_no_subclass():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = tiny("llama")

        def training_step(self, batch):
            return self.net(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.net.model.norm.parameters(), 0.1)

    def train(change):
        torch.manual_seed(0)
        module, quiet = change(Module()), {"barebones": True, "accelerator": "cpu"}
        batches = torch.utils.data.DataLoader(torch.randint(200, (8, 256)), batch_size=4)
        trainer = lightning.Trainer(max_epochs=1, **quiet)
        peak = tensor_peak_of(lambda: trainer.fit(module, batches), "cpu")
        return module.net.model.embed_tokens.weight.grad, peak

    (expected, plain), (actual, peak) = train(lambda module: module), train(rematerialize)
    assert torch.equal(actual, expected) and peak < 0.35 * plain


def test_four_bit_layers_of_bitsandbytes():
    import bitsandbytes

    def make():
        model = tiny("llama")
        for parent in [module for layer in model.model.layers for module in layer.modules()]:
            for name, child in list(parent.named_children()):
                if isinstance(child, torch.nn.Linear):
                    sizes = child.in_features, child.out_features
                    packed = bitsandbytes.nn.Linear4bit(*sizes, bias=False, quant_type="nf4")
                    packed.load_state_dict(child.state_dict())
                    setattr(parent, name, packed.to("cpu"))
        model.is_loaded_in_4bit = True
        return job_of(with_lora(model, ["q_proj", "v_proj"]))

    assert_saves(make)


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_a_mixture_of_experts(experts):
    def make():
        model = tiny("mixtral", num_local_experts=4)
        model.set_experts_implementation(experts)
        model.model.layers.requires_grad_(False)
        return job_of(model)

    assert_saves(make, share=1 / 4)


def test_compiled_layers():
    def make():
        model = with_lora(tiny("llama"), ["q_proj", "v_proj"])
        for layer in model.base_model.model.model.layers:
            layer.compile()
        loss, trained = job_of(model)
        torch.autograd.grad(loss(), trained)
        return loss, trained

    assert_saves(make)
