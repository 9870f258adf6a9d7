"""Fine-tunes a Hugging Face language model on a text file, with a sharded optimizer. It needs `transformers`.

reknit run -n 4 --restarts 3 -- python examples/finetune.py README.md --checkpoints saved --save tuned
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import reknit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="the file to learn, in UTF-8")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=32, help="tokens in a sample")
    parser.add_argument("--copies", type=int, default=2, help="how many workers keep each piece of AdamW's state")
    parser.add_argument("--bf16", action="store_true", help="a bf16 model, with float32 master weights in the pieces")
    parser.add_argument("--checkpoints", metavar="FOLDER", help="keep checkpoints here, and resume from them")
    parser.add_argument("--init-from", metavar="FOLDER", help="begin with the weights of another job's checkpoint")
    parser.add_argument("--exact", action="store_true", help="the same bits with any workers")
    parser.add_argument("--save", metavar="FOLDER", help="write the tuned model here")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = torch.tensor(tokenizer(arguments.text.read_text("utf-8-sig"), verbose=False).input_ids)
    if len(tokens) < arguments.context:
        parser.error(f"{arguments.text} has {len(tokens)} tokens, and a sample needs {arguments.context}")
    dataset = tokens.unfold(0, arguments.context, arguments.context)
    dtype = torch.bfloat16 if arguments.bf16 else torch.float32
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    optimizer = reknit.shard(optimizer, copies=arguments.copies, master_dtype=torch.float32)
    scheduler = get_linear_schedule_with_warmup(optimizer, arguments.steps // 10, arguments.steps)

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    job = reknit.join(state, checkpoint_dir=arguments.checkpoints, init_from=arguments.init_from)
    model.to(job.device)
    for step in job.steps(dataset, global_batch=8, micro_batch=2, steps=arguments.steps, exact=arguments.exact):
        for batch in step:
            batch = batch.to(job.device)
            loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            step.record(loss=loss)
        if step.commit():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            if job.world.rank == 0:
                print(f"step {step.index}: loss {step.metrics['loss']:.4f} with {job.world.size} workers")
        optimizer.zero_grad()

    if arguments.save:
        job.once(lambda: (model.save_pretrained(arguments.save), tokenizer.save_pretrained(arguments.save)))


if __name__ == "__main__":
    main()
