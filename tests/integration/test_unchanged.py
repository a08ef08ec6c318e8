"""What a patch prints and saves, and what else it does as it trains, in real runs."""

import textwrap

from harness import ALTERNATIVES, PRELUDE, judge_of, repair


def versions(text):
    return [PRELUDE + ALTERNATIVES.sub(side, textwrap.dedent(text)) for side in (r"\1", r"\2")]


def test_measurements_do_not_count_and_what_stands_beside_them_does(runner, tmp_path):
    written, right = versions("""
        import logging, os, sys, tempfile, time, warnings
        logging.basicConfig(level="INFO", format="%(lineno)d %(message)s")
        net = mlp(3, 3)
        opt = sgd(net)
        folder = tempfile.mkdtemp(prefix="run-")
        start = time.perf_counter()
        for i, x in enumerate(torch.randn(4, 5, 3)):
            <<|x = x.clone()
            >>loss = net(x<<|.clone()>>).square().mean()
            x.mul_(2)
            opt.zero_grad()
            loss.backward()
            opt.step()
            warnings.warn("this names its line")
            sys.stdout.write(f"\\rbar {os.getpid()}")
            logging.info("loss %.4f after %d", loss.item() / 2, (time.perf_counter() - start) * 1e6)
        print(folder, loss<<|.detach()>>)
        torch.save({"net": net.state_dict(), "steps": i + 1}, f"{folder}/last.pt")
    """)
    verdict = judge_of(runner, tmp_path, written)
    assert verdict(right).status == "verified", verdict(right).reason
    assert "it prints" in verdict(right.replace("item() / 2", "item() / 3")).reason
    assert "`steps: 3`, where `steps: 4`" in verdict(right.replace("i + 1", "i")).reason


def test_a_recomputed_loss_excuses_only_what_follows_from_it(runner, tmp_path):
    written, right = versions("""
        actor, critic = mlp(3, 3), mlp(3, 1)
        opt_a, opt_c = sgd(actor), sgd(critic)
        errors = gains = 0
        for x in torch.randn(4, 5, 3):
            error = critic(x).square().mean()<<
            value = critic(actor(x))|>>
            opt_c.zero_grad()
            error.backward()
            opt_c.step()<<|
            value = critic(actor(x))>>
            gains += value.max().item()
            opt_a.zero_grad()
            value.mean().backward()
            opt_a.step()
            errors += error.item()
        print(errors / 4, gains / 4)
    """)
    verdict = judge_of(runner, tmp_path, written, chosen="replay")
    assert verdict(right).is_accepted, verdict(right).reason
    assert "it prints" in verdict(right.replace("errors / 4", "errors / 5")).reason
    assert (
        "`errors += error.item()`"
        in verdict(right.replace("errors += error.item()", "errors += value.sum().item()")).reason
    )


def test_a_reconnected_loss_is_judged_while_it_trains(runner, tmp_path):
    written, right = versions("""
        angles = nn.Parameter(torch.rand(2))
        opt = torch.optim.SGD([angles], lr=0.5)
        average = angles.detach().clone()
        for _ in range(4):
            terms = [(1j * angle).exp() for angle in angles]
            loss = torch.<<tensor|stack>>(terms).to(torch.complex64).sum().abs()
            opt.zero_grad()
            loss.backward()
            opt.step()
            average.lerp_(angles.detach(), 0.1)
        print(average)
    """)
    verdict = judge_of(runner, tmp_path, written)
    assert verdict(right).status == "verified", verdict(right).reason
    wrong = verdict(right.replace("detach(), 0.1", "detach(), 0.9"))
    assert (wrong.status, wrong.obligation) == ("refuted", "nothing else changed")


def test_a_clearing_is_added_on_every_way_past_the_step(runner, tmp_path):
    written, meant = versions("""
        net = mlp(3, 3)
        opt = sgd(net)
        for i, x in enumerate(torch.randn(6, 5, 3)):
            loss = net(x).square().mean()
            loss.backward()
            if i % 2:
                if loss.isnan():<<|
                    opt.zero_grad()>>
                    continue
                opt.step()<<|
                opt.zero_grad()>>
        show(net)
    """)
    assert repair(runner, tmp_path, written)[1] == meant
