"""A small language model for the Trainer, with padding, a metric and a callback that counts."""

from collections import Counter

import numpy as np
import torch
import transformers
from churn import Fate, reach
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

import reknit.transformers

TIMED = ("runtime", "per_second", "_time")


def samples(count, seed):
    random = np.random.default_rng(seed)
    rows = [(random.integers(1, 8) + np.arange(random.integers(3, 12))).tolist() for _ in range(count)]
    return [{"input_ids": row} for row in rows]


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def language_model(dropout=0.0):
    torch.manual_seed(0)
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"vocab_size": 24, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=1, eos_token_id=1, pad_token_id=0))


def accuracy(prediction):
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "samples": len(labels)}


def likeliest(logits, _):
    reach("evaluation")
    return logits.argmax(-1)


class Counting(TrainerCallback):
    """It has no `state()`, a value that differs between workers, and a file that only the main one opens."""

    def __init__(self):
        self.events, self.counts = [], Counter()

    def on_train_begin(self, args, state, control, **_):
        self.events = []
        if state.is_world_process_zero:
            self.file = open(f"{args.output_dir}/logged", "a", buffering=1)  # noqa: SIM115

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            print(state.global_step, file=self.file)


def _counter(event):
    def count(self, args, state, control, **_):
        self.events.append((event, state.global_step))
        self.counts[event] += 1
        Fate.now = state.global_step
        self.noise = np.random.default_rng().random()

    return count


for (
    _event
) in "epoch_begin step_begin substep_end pre_optimizer_step optimizer_step step_end epoch_end evaluate".split():  # noqa: SIM905
    setattr(Counting, f"on_{_event}", _counter(_event))


def arguments(folder, kind=TrainingArguments, **changes):
    options = {"per_device_train_batch_size": 3, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2}
    options |= {"num_train_epochs": 2, "learning_rate": 0.01, "warmup_steps": 2, "max_grad_norm": 0.5, "use_cpu": True}
    options |= {"logging_steps": 2, "eval_strategy": "steps", "eval_steps": 4, "save_steps": 4, "disable_tqdm": True}
    return kind(folder, **options | {"include_num_input_tokens_seen": "non_padding", "report_to": []} | changes)


def make(
    folder, kind=reknit.transformers.Trainer, model=None, args=(), dropout=0.0, data=None, callbacks=(), **options
):
    model = language_model(dropout) if model is None else model
    model.register_forward_hook(lambda module, *_: reach("training") if module.training else None)
    save = model.save_pretrained

    def save_pretrained(*arguments, **keywords):
        save(*arguments, **keywords)
        reach("saving")

    model.save_pretrained = save_pretrained
    return kind(
        model=model,
        args=arguments(folder, **dict(args)),
        train_dataset=samples(50, 0) if data is None else data,
        eval_dataset=samples(14, 1),
        callbacks=[Counting(), *callbacks],
        **{"data_collator": collate, "compute_metrics": accuracy, "preprocess_logits_for_metrics": likeliest} | options,
    )


def untimed(logs):
    return {key: value for key, value in sorted(logs.items()) if not key.endswith(TIMED)}


def result(trainer):
    counting = next(one for one in trainer.callback_handler.callbacks if isinstance(one, Counting))
    return {
        "weights": dict(trainer.model.state_dict()),
        "logs": [untimed(logs) for logs in trainer.state.log_history],
        "events": counting.events,
        "counts": dict(counting.counts),
        "best": trainer.state.best_global_step,
    }


def trained(folder, resume=None, **options):
    trainer = make(folder, **options)
    trainer.train(resume)
    return result(trainer)


def stock(folder, **options):
    return trained(folder, kind=options.pop("kind", transformers.Trainer), **options)
