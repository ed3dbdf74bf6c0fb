"""Fine-tunes a pretrained language model with LoRA, within a named budget.

The model is handed to Transformers' Trainer as it is, after one call of `rematerialize`. It learns
the prose of Python's own manual. The script needs transformers and peft, and downloads the model.
"""

import pydoc_data.topics
import tempfile
import time

import _common
import peft
import torch
import transformers
from matplotlib.figure import Figure

from checkpointing import rematerialize


def compare(model: peft.PeftModel, batch: torch.Tensor, budget: str) -> None:
    """Prints the peak and the time of one step: plain, with the model's checkpointing, and ours."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = []

    def step() -> None:
        torch.manual_seed(0)
        gradients.append(_common.gradient(model(input_ids=batch, labels=batch).loss, trained))
        gradients[-1].sum().item()  # This waits for an accelerator.

    def measure(label: str) -> None:
        peak = _common.peak_mib(step, batch.device)
        start = time.perf_counter()
        step()
        print(f"{label}: {peak:.0f} MiB, {time.perf_counter() - start:.2f} s")

    measure("plain")
    model.gradient_checkpointing_enable()
    measure("the model's own checkpointing")
    model.gradient_checkpointing_disable()
    rematerialize(model, memory_budget=budget)
    measure("rematerialize")
    difference = _common.difference(gradients[-1], gradients[0])
    print(f"gradient difference from the plain run: {difference:.1e}")


def main() -> None:
    parser = _common.parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--budget", help="the default is 400 MiB, or 100 MiB with --quick")
    options = parser.parse_args()
    length, steps, budget = (64, 8, "100 MiB") if options.quick else (256, 60, "400 MiB")

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    model.to(options.device).train()
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = tokens.unfold(0, length, length)
    rows = [{"input_ids": row, "labels": row} for row in rows[torch.randperm(len(rows))]]

    batch = torch.stack([row["input_ids"] for row in rows[:2]]).to(options.device)
    compare(model, batch, options.budget or budget)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=1e-3,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=options.device.type == "cpu",
            disable_tqdm=True,
            label_names=["labels"],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows[8:], eval_dataset=rows[:8]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print(f"held-out loss: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")

    figure = Figure(layout="constrained")
    figure.add_subplot(xlabel="step", ylabel="training loss").plot(losses)
    _common.save(figure, options.out, "fine_tune")


if __name__ == "__main__":
    main()
