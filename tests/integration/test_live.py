"""Real training under `safegrad run`, `watch()` and `pytest --safegrad`."""

import re
import signal
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from harness import CRASHING, FIXED, PRELUDE, cases, look_alikes, python, repairs, write
from watching import in_a_fork, without_routine_lines

import safegrad
from safegrad.probe.hosts.live.watch import LiveWatch

LOOP = PRELUDE + textwrap.dedent("""\
    net = mlp(3, 3)
    opt = sgd(net)
    for step, x in enumerate(torch.randn({steps}, 5, 3), 1):
        y = net(x).tanh()
        {line}
        {clear}
        y.square().mean().backward()
        opt.step()
    print("finished at", step)
    """)
ALL_REPAIRS = {case.id: case.values[0] for case in (*repairs(), *cases("untrained/chosen.txt"))}


def loop(line="pass", clear="opt.zero_grad()", steps=40):
    return LOOP.format(line=line, clear=clear, steps=steps)


def line_of(text, part):
    return text[: text.index(part)].count("\n") + 1


def run(folder, text, *flags, command=("main.py",)):
    return python("-m", "safegrad", "run", *flags, "--", sys.executable, *command, cwd=write(folder, {"main.py": text}))


@pytest.fixture
def watched(tmp_path):
    """In a fork, so that no program's state outlasts it."""

    def watch(text, before="", is_watched=True, **options):
        write(tmp_path, {"main.py": text, "setup.py": before})
        *found, modes = in_a_fork(tmp_path, options if is_watched else None, before)
        assert modes == 0
        return found

    return watch


def test_a_crash_is_explained_below_its_traceback(tmp_path):
    done = run(tmp_path, CRASHING)
    traceback, _, report = done.stderr.partition("safegrad: the crash at step 1")
    assert done.returncode == 1 and "modified by an inplace operation" in traceback
    assert "probe" not in traceback and "__torch_function__" not in traceback
    for role, code in (("saved", "net(x)"), ("written", "x.mul_(2)"), ("read", "loss.backward()")):
        assert re.search(rf"{role} +main.py:{line_of(CRASHING, code)} ", report), report
    assert "net(x.clone())" in report and "unverified" in report
    assert f"safegrad fix . -- {sys.executable} main.py" in report
    assert (tmp_path / "main.py").read_text() == CRASHING


def test_the_run_is_the_real_one(tmp_path):
    text = FIXED + "open('log.txt', 'w').write(input())\nimport sys\nprint(sys.argv[1:])\nsys.exit(7)\n"
    command = ("main.py", "--stop", "a b")
    plain = python(*command, cwd=write(tmp_path, {"main.py": text}), input="first")
    done = python("-m", "safegrad", "run", "--", sys.executable, *command, cwd=tmp_path, input="typed")
    assert (done.returncode, done.stdout, without_routine_lines(done.stderr)) == (7, plain.stdout, "")
    assert (tmp_path / "log.txt").read_text() == "typed"


def test_a_run_says_early_and_at_its_end_what_it_has_watched(tmp_path):
    text = loop(steps=237).replace("opt = sgd(net)", "spare = mlp(3, 3)\nopt = sgd(net, spare)")
    text = text.replace("y = net(x)", "y = (net(x) if step < 50 else net[0](x))")
    assert run(tmp_path, text).stderr.splitlines() == [
        "safegrad: no fault in the first 10 steps; watching goes on",
        "safegrad: `spare[0].weight` and 3 more have had no gradient in any step",
        "safegrad: `net[2].weight` and 1 more have had no gradient since step 50",
        "safegrad: watched 237 steps, and found no fault. "
        "Not seen: single operations in the 223 steps left untraced for speed",
        "safegrad: `net[2].weight` and 1 more have had no gradient since step 50",
    ]
    assert run(tmp_path, "print(1)").stderr == "safegrad: saw no training\n"


def test_a_fault_that_cannot_be_worded_does_not_pass_for_none(tmp_path):
    breaking = "open('pyproject.toml', 'w').write('[tool.safegrad]\\nunknown = 1')\n"
    *_, closing = run(tmp_path, breaking + loop(clear="pass")).stderr.splitlines()
    assert "found a fault that safegrad could not word" in closing


def test_a_scaler_that_skips_every_step_is_no_silence(capsys):
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu")
    with safegrad.watch():
        for step in range(130):
            optimizer.zero_grad()
            scaler.scale((weight * (step < 20)).square().sum().sqrt()).backward()
            scaler.step(optimizer)
            scaler.update()
        assert "safegrad: no optimizer has stepped since step 20" in capsys.readouterr().err


def test_a_watch_says_what_it_could_not_see(capsys):
    weight = torch.ones(2, requires_grad=True)
    with safegrad.watch() as watching:
        weight.sum().backward()
        thread = threading.Thread(target=weight.sum().backward)
        thread.start()
        thread.join()
    assert (
        watching.summary == "safegrad: watched 1 backward pass, and found no fault. Not seen: training on other threads"
    )
    assert capsys.readouterr().err == f"{watching.summary}\n"


def test_a_signal_reaches_the_program_itself(tmp_path):
    write(tmp_path, {"main.py": "import os, time\nprint(os.getpid(), flush=True)\ntime.sleep(60)\n"})
    command = [sys.executable, "-m", "safegrad", "run", "--", sys.executable, "main.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(signal.SIGUSR1)
        assert process.wait() == -signal.SIGUSR1


@pytest.mark.parametrize(("words", "message"), [((), "name a command"), (("--", "main.py"), "`python main.py`")])
def test_a_missing_command(words, message, tmp_path):
    done = python("-m", "safegrad", "run", *words, cwd=tmp_path)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_ranks_warn_once_and_their_crash_follows_the_launchers_traceback(tmp_path):
    text = ALL_REPAIRS["a layer that is frozen after wrapping"].written
    done = run(tmp_path, text)
    assert done.returncode == 1
    assert done.stderr.count("\nSG801") == 1
    assert done.stderr.index("SG801") > done.stderr.rindex("Expected to have finished reduction")
    # The call that goes round the wrapper is at fault, and not the layer that it enters.
    text = ALL_REPAIRS["layers that are called one by one"].written.replace("mlp(3, 3)", "mlp(3, 6).append(Own(6, 3))")
    layer = "class Own(nn.Linear):\n    def forward(self, x):\n        return super().forward(x)\n\n"
    done = run(tmp_path, text.replace("def train(", layer + "def train(").replace("net[2]", "net[3]"))
    assert "`net[3](net[0](x).tanh())` goes round" in done.stderr
    assert (done.returncode, done.stderr.count("\nSG802")) == (0, 1)


def test_an_error_that_a_launcher_swallows_is_explained(tmp_path):
    launcher = "import runpy, sys\ntry:\n    runpy.run_path('main.py')\nexcept RuntimeError:\n    sys.exit('failed')\n"
    done = run(write(tmp_path, {"launch.py": launcher}), CRASHING, command=("launch.py",))
    assert (done.returncode, "SG101 main.py" in done.stderr) == (1, True), done.stderr


CORRECT = [
    case
    for case in (*look_alikes(), *cases("clean.txt"))
    if not re.search("multiprocessing|never ends|compile", case.id + case.values[0].written)
]


@pytest.mark.parametrize("case", CORRECT)
def test_a_correct_program_trains_bit_for_bit_and_raises_no_alarm(case, watched):
    output, warnings, raised = watched(case.written, stop=True)
    assert (output, raised) == (watched(case.written, is_watched=False)[0], "")
    assert "safegrad: a silent fault" not in warnings and "safegrad itself" not in warnings


@pytest.mark.parametrize(
    "name",
    [
        "distances with a diagonal",
        "a parameter that is unsqueezed",
        "a head that is replaced, with a scheduler in between",
        "a whole loss that is wrapped again",
        "zero_grad between backward and step",
        "unscaling after the clipping",
        "an output on ctx that is then shifted",
        "a lambda that reads the loop index",
        "an input inside a dict",
        "a list of losses",
    ],
)
def test_a_silent_fault_is_named_once_and_trains_as_it_did(name, watched):
    case = ALL_REPAIRS[name]
    output, warnings, raised = watched(case.written)
    assert (output, raised) == (watched(case.written, is_watched=False)[0], "")
    assert (warnings.count("safegrad: a silent fault"), warnings.count(f"\n{case.expected} ")) == (1, 1), warnings


@pytest.mark.parametrize(
    ("family", "name", "code"),
    [
        ("cut", "a backbone under no_grad", "SG711"),
        ("cut", "a code that is rounded", "SG712"),
        ("cut", "a gradient penalty", "SG713"),
        ("dropped", "a term that is only logged", "SG721"),
        ("broadcast", "a column against a row", "SG741"),
        ("loop_order", "a generator's loss left in the critic", "SG754"),
    ],
)
def test_what_may_be_meant_is_named_as_possible(family, name, code, watched):
    [text] = (case.values[0].written for case in cases(f"{family}/chosen.txt") if case.id == name)
    output, warnings, raised = watched(text)
    assert (output, raised) == (watched(text, is_watched=False)[0], "")
    assert (warnings.count("possibly a silent fault"), re.findall(r"\nSG\d+", warnings)) == (1, [f"\n{code}"]), warnings


def test_an_evaluation_long_after_the_traced_steps_is_seen_to_leave_eval_mode(watched):
    evaluation = "if step == 90: net.eval(); torch.no_grad()(net)(x); continue"
    text = loop(evaluation, steps=100).replace("mlp(3, 3)", "mlp(3, 3).append(nn.Dropout())")
    assert "\nSG731 " in watched(text)[1]
    assert "SG731" not in watched(text.replace("continue", "net.train(); continue"))[1]


def test_what_an_operation_saves_for_itself_may_change(watched):
    # As cuDNN's RNN advances its dropout state.
    operation = textwrap.dedent("""\
        import torch
        from torch.overrides import handle_torch_function, has_torch_function
        draws = torch.zeros(4)
        class Dropping(torch.autograd.Function):
            forward = staticmethod(lambda ctx, y: ctx.save_for_backward(draws) or y + 0)
            backward = staticmethod(lambda ctx, gradient: gradient)
        def drop(y):
            if has_torch_function([y]):
                return handle_torch_function(drop, [y], y)
            y = Dropping.apply(y)
            draws.numpy()[0] += 1
            return y
        """)
    assert watched(operation + loop("y = drop(y)", steps=4)) == ["finished at 4\n", "", ""]


def test_a_constant_in_a_builtin_sum_is_not_even_a_possible_fault(watched):
    assert watched(loop("y.mean().item()").replace("y.square().mean()", "sum([y.mean(), y.std(), 0.9])"))[1:] == [
        "",
        "",
    ]


def test_a_silent_write_is_named(watched):
    _, warnings, _ = watched(loop("loss = (y * x).sum() + net(x).sum(); x.data.zero_(); y = y + loss"))
    assert "SG102" in warnings


def test_a_nan_in_a_step_that_is_not_traced_is_named_with_its_step(watched):
    _, warnings, _ = watched(loop("y = (y.abs() * (step != 70)).sqrt()", steps=80))
    assert warnings.count("silent fault") == 1 and "from step 70" in warnings
    assert re.search(r"SG605 \S+  `y.square\(\).mean\(\).backward\(\)`", warnings)
    assert "SG601" in watched(loop("y = (y.abs() * (step != 70)).sqrt()", steps=80), trace=True)[1]


def test_late_divergence_is_still_called_that(watched):
    assert "SG604" in watched(loop("y = net(x) * (1 if step < 30 else 100)", steps=80))[1]


def test_a_nan_of_the_forward_pass_is_traced_to_the_operation_that_makes_it(watched):
    masking = "y = y + torch.zeros(3).masked_fill(torch.tensor(step == 3), -torch.inf)"
    text = loop(f"{masking}\n    y = y.softmax(1)\n    y = y.sin()")
    _, warnings, _ = watched(text)
    assert re.search(r"SG602 \S+  `y.softmax\(1\)` gives NaN", warnings)
    assert f"made     main.py:{line_of(text, masking)}" in warnings


def test_a_new_path_is_traced(watched):
    _, warnings, _ = watched(loop(clear="step < 60 and opt.zero_grad()", steps=80))
    assert "SG751" in warnings and re.search(r"from step 6\d", warnings)


@pytest.mark.parametrize("trace", [False, True])
def test_a_late_crash(trace, watched):
    text = loop("if step == 300: y *= 2", steps=300)
    *_, raised = watched(text, trace=trace)
    assert "the crash at step 300" in raised and "SG101" in raised
    assert f"{'written ' if trace else 'a guess:'} main.py:{line_of(text, 'y *= 2')}" in raised
    assert ("guess" in raised) != trace


def test_the_command_reaches_a_late_step(tmp_path):
    done = run(tmp_path, loop("if step == 70: y *= 2", steps=80), "--save-to", "off")
    command = re.search(r"patch: safegrad (.*)", done.stderr)[1].split()
    assert command[:4] == ["fix", ".", "--steps", "73"]
    assert "verified on cpu" in python("-m", "safegrad", *command, cwd=tmp_path).stdout


def test_what_was_built_before_the_watch_is_taken_up(watched):
    setup, _, training = ALL_REPAIRS["heads in a dict"].written.partition("for x in")
    _, warnings, _ = watched(f"for x in{training}", before=setup)
    assert re.search(rf"SG701 \S*setup.py:{line_of(setup, 'self.heads =')}", warnings), warnings
    # A right program may keep layers in a plain dict too.
    assert "safegrad: a silent fault" not in warnings


def test_stop_raises_and_noqa_silences(watched):
    assert watched(loop(clear="pass"), stop=True)[2].startswith("SilentFaultError")
    assert watched(loop(clear="pass").replace("opt.step()", "opt.step()  # noqa: SG751"), stop=True)[1:] == ["", ""]


def test_an_error_that_is_not_autograds_gets_no_note(watched):
    assert watched(loop("{}['key']"))[2] == "KeyError: 'key'"


def test_attention_keeps_its_fused_kernel_in_evaluation(watched):
    text = PRELUDE + textwrap.dedent("""\
        teacher = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        with torch.no_grad():
            print(teacher(torch.randn(4, 6, 8)).flatten().tolist())
        """)
    assert watched(text)[0] == watched(text, is_watched=False)[0]


@pytest.mark.parametrize(
    "method",
    [
        "probe.log.history.History.mark",
        "probe.log.ledger.Ledger.follow",
        "probe.recording.recorder.Recorder._note_gradients",
        "probe.recording.recorder.Recorder._note_backward",
        "faults.overwritten.live.LiveOverwrites._noted",
        "faults.overwritten.live.LiveOverwrites._before_node",
        "faults.checkpoint.detect.Segments._compare",
        "probe.tracing.loop.LoopEvents._note_clip",
        "faults.loop_order.detect.Order.review",
        "probe.hosts.live.steps.Steps.glance",
    ],
)
def test_training_goes_on_if_safegrad_fails(method, watched):
    module, owner, name = f"safegrad.{method}".rsplit(".", 2)
    text = loop("y = torch.utils.checkpoint.checkpoint(torch.sin, y, use_reentrant=False)") + "show(net)\n"
    text = text.replace("    opt.step()", "    nn.utils.clip_grad_norm_(net.parameters(), 0.1)\n    opt.step()")
    output, warnings, raised = watched(text, before=f"from {module} import {owner}\n{owner}.{name} = None\n")
    assert (output, raised) == (watched(text, is_watched=False)[0], "")
    assert warnings.count("safegrad itself failed") == 1


def test_a_watch_leaves_torch_as_it_was():
    def parts():
        return torch.Tensor.backward, torch.nn.Module.train, torch.nn.utils.clip_grad_norm_, LiveWatch.current

    before = parts()
    with safegrad.watch():
        assert parts() != before
    assert parts() == before


TESTS = """\
import pytest


def test_crash():
    import crashing


def test_silent():
    import uncleared


def test_sound():
    import sound


@pytest.mark.no_safegrad
def test_exempt():
    import exempt
"""


def test_the_pytest_plugin_under_xdist(tmp_path):
    uncleared = loop(clear="pass")
    files = {"test_it.py": TESTS, "crashing.py": CRASHING, "uncleared.py": uncleared, "exempt.py": uncleared}
    done = python("-m", "pytest", "--safegrad", "-n", "2", cwd=write(tmp_path, {**files, "sound.py": FIXED}))
    assert "2 failed, 2 passed" in done.stdout, done.stdout
    assert "SG101 crashing.py" in done.stdout and "SG751 uncleared.py" in done.stdout
    assert "safegrad fix . -- pytest test_it.py::test_silent" in done.stdout
    [summary] = re.findall(r"safegrad: watched 44 steps in 2 tests, and found .*", done.stdout)
    assert "SG101 at crashing.py" in summary and "SG751 at uncleared.py" in summary


def test_without_its_flag_the_plugin_loads_nothing(tmp_path):
    loaded = "[name for name in sys.modules if name.startswith(('torch', 'safegrad'))]"
    test = f"import sys\n\ndef test():\n    print({loaded})\n"
    done = python("-m", "pytest", "-s", cwd=write(tmp_path, {"test_it.py": test}))
    assert "['safegrad', 'safegrad.pytest_plugin']" in done.stdout
