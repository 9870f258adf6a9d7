"""How gradients are laid out, rounded and summed, on a CPU and on the fake GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_same, die, outcomes, run

import reknit


def test_half_precision_gradients_are_summed_in_float32(start_device):
    def program(rank):
        start_device(rank)
        weight = torch.zeros(2, dtype=torch.bfloat16, requires_grad=True)
        for step in reknit.join(state={"weight": weight}).steps(1024, global_batch=1024, micro_batch=1, steps=1):
            for _ in step:
                weight.sum().backward()
            step.commit()
        return weight.grad

    assert_same(run(2, program), [torch.ones(2, dtype=torch.bfloat16)] * 2)


@pytest.mark.parametrize("reduce_in_float32", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_members_sums_are_rounded_only_if_they_are_sent_as_they_are(dtype, reduce_in_float32, start_device):
    # The first member's sum needs more digits than half precision has, and the second's cancels the rest of it.
    terms = [1.0, 2.0**-12, -1.0, 0.0]

    def program(rank):
        start_device(rank)
        weight = torch.zeros(3, dtype=dtype, requires_grad=True)
        job = reknit.join(state={"weight": weight})
        for step in job.steps(4, 4, 1, steps=2, shuffle=False, reduce_in_float32=reduce_in_float32):
            weight.grad = None
            for (sample,) in step:
                (weight * terms[sample]).sum().backward()
            assert step.commit()
        return weight.grad

    assert_same(run(2, program), [torch.full((3,), 2.0**-14 if reduce_in_float32 else 0.0, dtype=dtype)] * 2)


def test_float16_that_is_sent_as_it_is_neither_overflows_nor_underflows_whatever_the_weights(start_device):
    def program(rank):
        start_device(rank)
        weight, log = torch.zeros(2, dtype=torch.float16, requires_grad=True), []
        for step in reknit.join(state={"weight": weight}).steps(4, 4, 1, steps=7, reduce_in_float32=False):
            for _ in step:
                step.weight(torch.tensor(2.0 ** [20, 20, 21, 0, 0, -20, 20][step.index]))
                (weight * torch.tensor([1024, 2.0**-10])).sum().backward()
            assert step.commit()
            log.append(weight.grad.tolist())
            weight.grad = None
        return log

    assert run(2, program) == [[[1024, 2.0**-10]] * 7] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_exact_mode_sums_the_weighted_gradients_in_a_fixed_tree(dtype, start_device):
    """These bits are what checkpoints of earlier releases continue from."""
    shapes, weights = [(3,), (40_000,), (5, 7)], [3, 1, 7, 0, 11, 2, 5]
    torch.manual_seed(0)
    given = [[torch.randn(shape).to(dtype) for shape in shapes] for _ in weights]

    def program(rank):
        start_device(rank)
        parameters = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        for step in reknit.join(state={"parameters": parameters}).steps(7, 7, 1, steps=1, shuffle=False, exact=True):
            for (sample,) in step:
                step.weight(torch.tensor(weights[sample]))
                torch.autograd.backward(parameters, given[sample])
            assert step.commit()
        return [parameter.grad.clone() for parameter in parameters]

    def mean(gradients):
        wide = torch.promote_types(dtype, torch.float32)
        a, b, c, d, e, f, g = (x.to(wide) * (weight / 7) for x, weight in zip(gradients, weights, strict=True))
        return ((((a + b) + (c + d)) + ((e + f) + g)) * (7 / sum(weights))).to(dtype)

    assert_same(run(3, program), [[mean(gradients) for gradients in zip(*given, strict=True)]] * 3)


def test_members_may_keep_a_parameter_in_different_memory_formats(start_device):
    gradient = torch.arange(24.0).view(2, 3, 2, 2)

    def program(rank):
        start_device(rank)
        weight, verdicts = torch.zeros_like(gradient), []
        weight = (weight.to(memory_format=torch.channels_last) if rank else weight).requires_grad_()
        for step in reknit.join(state={"weight": weight}).steps(2, 2, 1, steps=2):
            for _ in step:
                (weight * gradient).sum().backward()
            verdicts.append(step.commit())
            if verdicts[-1]:
                assert torch.equal(weight.grad, gradient) and weight.grad.stride() == weight.stride()
            weight.grad = None
        return verdicts

    assert run(2, program) == [[False, True, True]] * 2


def test_a_gradient_that_the_program_keeps_is_not_written_by_later_steps(start_device):
    def program(rank):
        start_device(rank)
        weight, kept = torch.zeros(3, requires_grad=True), []
        for step in reknit.join(state={"weight": weight}).steps(4, 4, 1, steps=5):
            for _ in step:
                (weight * step.index).sum().backward()
            assert step.commit()
            kept.append(weight.grad)
            weight.grad = None
        return [gradient.tolist() for gradient in kept]

    assert run(2, program) == [[[index] * 3 for index in range(5)]] * 2


@pytest.mark.parametrize("exact", [False, True])
def test_a_steady_step_on_a_cpu_has_no_round_before_its_data_leaves(exact):
    def program(_):
        weight, mean, rounds = torch.zeros(100_000, requires_grad=True), torch.zeros(100_000), []
        job = reknit.join(state={"weight": weight, "mean": mean})
        for step in job.steps(4, 4, 1, steps=5, exact=exact):
            before = job._membership.counters()["rounds_before_launch"]
            for _ in step:
                weight.sum().backward()
                mean += 1
            assert step.commit()
            rounds.append(job._membership.counters()["rounds_before_launch"] - before)
            weight.grad = None
        assert job.shape_exchanges == 0
        return rounds[2:]

    assert run(3, program) == [[0, 0, 0]] * 3


def test_backward_passes_on_two_threads_send_each_bucket_once(start_device, monkeypatch):
    monkeypatch.setattr("reknit._gradients.layouts.BUCKET_BYTES", 4 << 18)

    def program(rank):
        start_device(rank)
        parameters = torch.nn.ParameterList(torch.zeros(1 << 18) for _ in range(7))
        for step in reknit.join(state={"model": parameters}).steps(2, global_batch=2, micro_batch=1, steps=60):
            for _ in step:
                # Autograd does this by itself for a model with one branch on the CPU and one on a GPU.
                with ThreadPoolExecutor() as threads:
                    losses = [sum((one * 1).sum() for one in list(parameters)[first::2]) for first in (0, 1)]
                    list(threads.map(torch.Tensor.backward, losses))
            assert step.commit() and all(torch.equal(one.grad, torch.ones(1 << 18)) for one in parameters)
            parameters.zero_grad()

    run(2, program)


@pytest.mark.parametrize("with_data", [True, False])
def test_an_abort_puts_back_the_gradients_of_earlier_steps(with_data, start_device, cluster):
    def program(rank):
        start_device(rank)
        model = torch.nn.ParameterList(torch.ones(2) for _ in range(2))
        job = reknit.join(state={"model": model})
        for step in job.steps(3, 3, 1, steps=3) if with_data else job.steps(steps=3):
            # A regulariser, which adds in place to what the step before has left.
            (model[0] * 4).sum().backward()
            for _ in step if with_data else [0]:
                (model[0] + model[1]).sum().backward()
            if (rank, step.index) == (2, 1):
                die()
            step.commit()
        return [one.grad.clone() for one in model]

    expected = [torch.full((2,), 15.0), torch.full((2,), 3.0)]
    assert_same(outcomes(cluster.founders(3, program)[:2]), [expected] * 2, 1e-6)


@pytest.mark.parametrize("writer", ["numpy", "scaler"])
def test_a_write_that_torch_does_not_count_keeps_buckets_from_leaving_early(writer, start_device, small_buckets):
    def program(rank):
        start_device(rank)
        model, log = torch.nn.ParameterList(torch.zeros(40) for _ in range(3)), []
        for step in reknit.join(state={"model": model}).steps(2, 2, 1, steps=4):
            for _ in step:
                # A scaled loss overflows at first.
                (sum(model).sum() * (4 if step.index else torch.inf)).backward()
                if writer == "numpy":
                    model[2].grad.numpy()[:] /= 4
                else:
                    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
                    scaler.scale(torch.ones(()))
                    scaler.unscale_(torch.optim.SGD([model[2]]))
            assert step.commit()
            log.append(model[2].grad[0].item())
            model.zero_grad()
        return log

    assert run(2, program) == [[torch.inf, 1, 1, 1]] * 2


def test_a_parameter_may_have_wider_gradients_and_may_shrink(start_device):
    def program(rank):
        start_device(rank)
        weight, log = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16)), []
        weight.grad_dtype = torch.float32
        for step in reknit.join(state={"weight": weight}).steps(2, 2, 1, steps=2, shuffle=False):
            for (sample,) in step:
                (weight * [2, 2.0**-11][sample]).sum().backward()
            assert step.commit()
            log.append(weight.grad.clone())
            weight.grad, weight.data = None, weight.data[:2]
        return log

    assert_same(run(2, program), [[torch.full((size,), 1 + 2.0**-12) for size in (4, 2)]] * 2)


@pytest.mark.parametrize("writer", ["numpy", "a view in numpy", "dlpack", "scaler"])
def test_such_a_write_may_begin_in_the_middle_of_a_loop(writer, start_device, small_buckets):
    def write(parameter):
        if writer == "scaler":
            scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
            scaler.scale(torch.ones(()))
            scaler.unscale_(torch.optim.SGD([parameter]))
        elif writer == "dlpack":
            torch.from_dlpack(parameter.grad).data.div_(4)
        else:
            (parameter.grad if writer == "numpy" else parameter.grad.detach().view(4, 10)).numpy()[:] /= 4

    def program(rank):
        start_device(rank)
        model, log = torch.nn.ParameterList(torch.zeros(40) for _ in range(3)), []
        for step in reknit.join(state={"model": model}).steps(4, 4, 1, steps=4):
            for _ in step:
                (sum(model).sum() * 4).backward()
                if step.index > 1:
                    write(model[2])
            if step.commit():
                log.append(model[2].grad[0].item())
            model.zero_grad()
        return log

    assert run(2, program) == [[4, 4, 1, 1]] * 2
