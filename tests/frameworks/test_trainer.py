"""`reknit.transformers` beside the stock Trainer, on the same batches."""

import json
import warnings
from functools import partial

import datasets
import peft
import pytest
import torch
import transformers
import trl
from churn import on_workers
from closeness import assert_close
from harness import alone, assert_same
from tokenizers import Tokenizer, models
from trainer_job import arguments, collate, language_model, make, result, samples, stock, trained, untimed
from transformers import EarlyStoppingCallback, Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainerCallback
from trl import SFTTrainer

import reknit
from reknit.transformers import Trainer, elastic

# Adam makes a full step of a gradient that is only rounding, as that of a key's bias is.
SGD = {"optim": "sgd", "learning_rate": 0.3}


class OwnLoss(transformers.Trainer):
    """It ignores `num_items_in_batch`, logs, counts and keeps its losses."""

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.batches, self.losses = 0, []

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        self.batches += 1
        self.losses.append(outputs.loss.detach())
        if model.training:
            self.log({"rows": len(inputs["labels"])})
        return (outputs.loss, outputs) if return_outputs else outputs.loss


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(samples(50, 0))


def with_lora(dropout=0.0):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(language_model(dropout), config)


CASES = {
    "adam": lambda: {"args": {"adam_epsilon": 1e-4, "weight_decay": 0.1, "lr_scheduler_type": "cosine"}},
    "by epochs": lambda: {
        "args": SGD
        | dict.fromkeys(["eval_strategy", "save_strategy", "logging_strategy"], "epoch")
        | {"eval_on_start": True, "num_train_epochs": 2.5, "lr_scheduler_type": "reduce_lr_on_plateau"}
        | {"lr_scheduler_kwargs": {"mode": "max", "patience": 0}, "metric_for_best_model": "loss", "warmup_steps": 0}
    },
    "early stopping": lambda: {
        "args": SGD | {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True},
        "callbacks": [EarlyStoppingCallback(2)],
    },
    "by length": lambda: {"args": SGD | {"train_sampling_strategy": "sequential", "dataloader_drop_last": True}},
    "smoothing": lambda: {"args": SGD | {"label_smoothing_factor": 0.1, "dataloader_num_workers": 1}},
    "peft": lambda: {"args": SGD | {"load_best_model_at_end": True}, "model": with_lora()},
    "bf16": lambda: {"args": SGD | {"bf16": True}},
    "stream": lambda: {"args": SGD | {"max_steps": 12}, "data": Rows()},
}


@pytest.mark.parametrize("case", CASES)
def test_one_worker_gives_the_stock_trainers_weights_logs_and_callbacks(case, tmp_path):
    expected = alone(lambda: stock(tmp_path / "stock", **CASES[case]()))
    got = alone(lambda: trained(tmp_path / "own", **CASES[case]()))
    assert_close(got, expected, 2e-2 if case == "bf16" else 2e-4)
    assert expected["counts"]["evaluate"] > 1 and (case != "early stopping" or expected["counts"]["step_end"] == 12)
    names = [
        sorted(str(path.relative_to(tmp_path / run)) for path in (tmp_path / run).rglob("*"))
        for run in ("own", "stock")
    ]
    assert [name for name in names[0] if not name.endswith("reknit_state.bin")] == names[1]


def test_a_subclass_has_the_stock_losses_and_attributes_on_every_worker(tmp_path):
    def program(kind, **options):
        trainer = make(tmp_path / kind.__module__, kind, args=SGD, **options)
        trainer.train()
        return result(trainer), trainer.batches, trainer.losses

    expected = alone(lambda: program(OwnLoss))
    for got in on_workers(2, lambda: program(elastic(OwnLoss), global_batch=6)):
        assert_close(got, expected)


@pytest.mark.parametrize("kind", [transformers.Trainer, OwnLoss])
def test_by_default_two_workers_have_twice_the_batch_as_under_ddp(kind, tmp_path):
    """A loss that ignores the labels' count is summed over the accumulation steps, and averaged over the processes."""
    data = [{"input_ids": [1 + at % 7, 9, 10 + at % 5]} for at in range(48)] if kind is OwnLoss else None
    once = SGD | {"gradient_accumulation_steps": 1}
    expected = alone(
        lambda: stock(tmp_path / "stock", kind=kind, data=data, args=once | {"per_device_train_batch_size": 6})
    )
    got = on_workers(2, lambda: trained(tmp_path / "own", kind=elastic(kind), data=data, args=once))[1]
    assert_close(got["weights"], expected["weights"])
    losses = [[(logs["loss"], logs["epoch"]) for logs in one["logs"] if "loss" in logs] for one in (got, expected)]
    assert_close(*losses)


def test_seq2seq_generates_each_sample_once(tmp_path):
    def program(kind, **options):
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 24}
        model = transformers.T5ForConditionalGeneration(
            transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
        )
        args = SGD | {"kind": Seq2SeqTrainingArguments, "predict_with_generate": True, "generation_max_length": 12}
        metric = {"compute_metrics": lambda one: {"sum": one.predictions.sum()}, "preprocess_logits_for_metrics": None}
        trainer = make(tmp_path / kind.__module__, kind, model, args | {"max_steps": 4}, **metric, **options)
        trainer.train()
        predictions, labels, metrics = trainer.predict(samples(9, 2))
        return result(trainer), predictions.tolist(), labels.tolist(), untimed(metrics)

    expected = alone(lambda: program(Seq2SeqTrainer))
    assert len(expected[1]) == 9
    for got in on_workers(2, lambda: program(elastic(Seq2SeqTrainer), global_batch=6)):
        assert_close(got, expected)


def test_trls_sft_trainer_logs_the_entropy_and_the_tokens_of_all_workers(tmp_path):
    def program(kind, **options):
        words = Tokenizer(models.WordLevel({str(number): number for number in range(24)}, "2"))
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="1")
        trainer = kind(
            language_model(),
            arguments(tmp_path / kind.__module__, trl.SFTConfig, **SGD, bf16=False, max_steps=10),
            train_dataset=datasets.Dataset.from_list(samples(50, 0)),
            eval_dataset=datasets.Dataset.from_list(samples(14, 1)),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True),
            **options,
        )
        trainer.train()
        return dict(trainer.model.state_dict()), [untimed(logs) for logs in trainer.state.log_history]

    expected = alone(lambda: program(SFTTrainer))
    assert {"entropy", "num_tokens", "mean_token_accuracy"} <= expected[1][0].keys()
    for got in on_workers(2, lambda: program(elastic(SFTTrainer), global_batch=6)):
        assert_close(got, expected)


@pytest.mark.parametrize("is_stream", [False, True])
def test_metrics_by_batch_get_the_inputs_of_each_batch_in_order(is_stream, tmp_path):
    def program(kind):
        seen = []

        def by_batch(prediction, compute_result):
            seen.append((prediction.inputs["input_ids"].tolist(), prediction.losses.tolist(), compute_result))
            return {"batches": len(seen)}

        args = {"batch_eval_metrics": True, "include_for_metrics": ["inputs", "loss"]}
        trainer = make(tmp_path, kind, args=args, compute_metrics=by_batch)
        return untimed(trainer.evaluate(Rows() if is_stream else None)), seen

    expected = alone(lambda: program(transformers.Trainer))
    for got in on_workers(3, lambda: program(Trainer)):
        assert_close(got, expected)


@pytest.mark.parametrize("shard_optimizer", [False, True])
def test_each_resumes_from_the_others_checkpoint(shard_optimizer, tmp_path):
    options = {"args": {"adam_epsilon": 1e-4}}
    own = partial(trained, **options, global_batch=6, shard_optimizer=shard_optimizer)
    expected = alone(lambda: stock(tmp_path / "stock", **options))["weights"]
    on_workers(3, lambda: own(tmp_path / "own"))
    assert_close(
        alone(lambda: stock(tmp_path / "a", resume=str(tmp_path / "own/checkpoint-12"), **options))["weights"], expected
    )
    assert_close(
        on_workers(3, lambda: own(tmp_path / "b", str(tmp_path / "stock/checkpoint-12")))[2]["weights"], expected
    )


def test_two_trainers_in_one_script_and_a_save_that_only_the_main_worker_calls(tmp_path):
    def program(folder):
        first = make(
            folder / "first", dropout=0.1, args={"max_steps": 3}, global_batch=6, exact=True, shard_optimizer=True
        )
        before = first.evaluate()["eval_loss"]
        first.train()
        if first.is_world_process_zero():
            first.save_model(str(folder / "model"))
        second = make(folder / "second", model=first.model, args={"max_steps": 3}, global_batch=12, exact=True)
        second.train()
        return before, result(second), untimed(second.evaluate())

    expected = alone(lambda: program(tmp_path / "alone"))
    for got in on_workers(3, lambda: program(tmp_path / "three")):
        assert_same(got, expected)
    assert (tmp_path / "three/model/model.safetensors").read_bytes() == (
        tmp_path / "alone/model/model.safetensors"
    ).read_bytes()


def test_a_stop_that_one_worker_decides_on_stops_all(tmp_path):
    class Clock(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3 and not state.is_world_process_zero:
                control.should_training_stop = control.should_save = True

    assert [one["counts"]["step_end"] for one in on_workers(2, lambda: trained(tmp_path, callbacks=[Clock()]))] == [
        3,
        3,
    ]
    assert json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["global_step"] == 3


def test_an_attribute_that_a_batch_overwrites_gets_a_warning(tmp_path):
    class Keeping(Trainer):
        def compute_loss(self, *arguments, **keywords):
            self.latest = super().compute_loss(*arguments, **keywords)
            return self.latest

    def program():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trained(tmp_path, kind=Keeping, args={"max_steps": 3, "save_steps": 1})
        return [str(one.message) for one in caught if str(one.message).startswith(("a batch has", "a hook has"))]

    assert [text.split(",")[0] for text in alone(program)] == ["a batch has changed Keeping.latest"]


def test_what_cannot_work_is_refused_by_name(tmp_path):
    class OwnLoop(Trainer):
        def _run_epoch(self, *_):
            pass

    def refused(text, action):
        with pytest.raises(reknit.UsageError, match=text):
            action()

    def program():
        settings = {"deepspeed": "ds.json", "fsdp": True, "auto_find_batch_size": True, "save_on_each_node": True}
        for name, value in (settings | {"optim": "lomo", "enable_jit_checkpoint": True}).items():
            setattr(args := arguments(tmp_path), name, value)
            refused(name, partial(Trainer, language_model(), args))
        refused("OwnLoop._run_epoch", make(tmp_path, OwnLoop).train)
        refused("multiple of the batch size 3 times the 2", make(tmp_path, global_batch=9).train)
        refused("global_batch must be", lambda: make(tmp_path, global_batch=-1))
        refused("subclass of transformers.Trainer", lambda: elastic(dict))
        trained(tmp_path, args={"max_steps": 4})
        refused(
            "batch size 3, and this program 2", lambda: trained(tmp_path, True, args={"per_device_train_batch_size": 2})
        )
        (tmp_path / "checkpoint-4/reknit_state.bin").write_bytes(b"\x01cut")
        refused("reknit_state.bin is damaged", lambda: trained(tmp_path, True))
        (tmp_path / "checkpoint-4/reknit_state.bin").unlink()
        refused("ignore_data_skip", lambda: trained(tmp_path, True, data=Rows(), args={"max_steps": 6}))
        transformers.Trainer._prepare_for_training = lambda self, steps: None
        refused(r"_prepare_for_training\(max_steps.*tested with 5.27", lambda: make(tmp_path))

    alone(program)


def test_a_script_that_has_joined_by_itself_is_told_so(tmp_path):
    def program():
        reknit.join()
        with pytest.raises(reknit.UsageError, match=r"Leave out reknit\.join"):
            Trainer(language_model(), arguments(tmp_path, eval_strategy="no"), collate)

    on_workers(1, program)


def test_a_sum_that_a_batch_resets_is_not_added_up_and_gets_a_warning(tmp_path):
    class Windowed(transformers.Trainer):
        def compute_loss(self, *arguments, **keywords):
            self.count += 1
            if self.count == 5:
                self.restart()
            return super().compute_loss(*arguments, **keywords)

        def restart(self):
            self.count = 0

    def program():
        trainer = make(tmp_path, elastic(Windowed), args={"max_steps": 3, "eval_strategy": "no"})
        trainer.count = 0
        with pytest.warns(UserWarning, match="a batch has changed Windowed.count"):
            trainer.train()
        return trainer.count

    assert alone(program) == 1


def test_the_main_worker_may_predict_by_itself_in_training_and_after_it(tmp_path):
    def program(kind, **options):
        class Predicting(TrainerCallback):
            def on_evaluate(self, args, state, control, **_):
                if state.is_world_process_zero:
                    losses.append(trainer.predict(samples(14, 2)).metrics["test_loss"])

        losses, trainer = [], make(tmp_path, kind, args=SGD | {"max_steps": 5}, callbacks=[Predicting()], **options)
        trainer.train()
        if trainer.is_world_process_zero():
            losses.append(trainer.predict(samples(14, 3)).metrics["test_loss"])
        return trainer.evaluate()["eval_loss"], losses

    loss, losses = alone(partial(program, transformers.Trainer))
    got = on_workers(2, partial(program, Trainer, global_batch=6))
    assert_close(sorted(got, key=lambda one: len(one[1])), [(loss, []), (loss, losses)])
