"""An emulated job changes no file that was there before it, and leaves no checkpoint."""

import os
import sys
from importlib.util import find_spec
from textwrap import dedent

import pytest

import overlaptrace
from overlaptrace.profiling.in_job.plan import SCRATCH_VARIABLE, CapturePlan
from overlaptrace.profiling.launch.held_back import holding_back
from tests.conftest import ROOT, missing
from tests.profiling.commands import finish, started

STARTUP = ROOT / "overlaptrace/profiling/in_job/startup"
IMPORTS = "import glob, json, os, shutil, tempfile\nfrom pathlib import Path\n"


def contents(folder):
    """Each file's bytes, mode and time; each link's target; and each folder."""

    def state(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)

    return {str(path.relative_to(folder)): state(path) for path in folder.rglob("*")}


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    for name in ["model.pt", "out/step-1/w.pt", "out/step-1/state.json", "out/step-2/w.pt"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"real {name}")
    (folder / "out/latest.txt").write_text("step-2")
    (folder / "out/newest").symlink_to("step-2")
    (folder / "train.log").write_text("earlier\n")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def guarded(project, tmp_path):
    """Runs a script under the guard, and returns what was said."""

    def run(script):
        scratch, said = tmp_path / "scratch", []
        scratch.mkdir()
        CapturePlan(skip=1000).write(scratch)
        (tmp_path / "script.py").write_text(IMPORTS + dedent(script))
        search_path = os.pathsep.join([str(STARTUP), *sys.path])
        env = {SCRATCH_VARIABLE: str(scratch), "PYTHONPATH": search_path}
        with (
            holding_back(scratch, said.append),
            started(sys.executable, tmp_path / "script.py", env=env, cwd=project) as process,
        ):
            done = finish(process)
        assert done.returncode == 0, done.stderr
        return said

    return run


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (
            "Path('model.pt').write_text('wrong'); assert open('model.pt').read() == 'wrong'",
            ["Held back from overwriting model.pt."],
        ),
        (
            "with open('model.pt', 'r+') as file: file.write('fake')\n"
            "assert Path('model.pt').read_text() == 'fake model.pt'",
            ["Held back from overwriting model.pt."],
        ),
        (
            "os.write(os.open('model.pt', os.O_WRONLY | os.O_TRUNC), b'wrong')\n"
            "os.truncate('out/latest.txt', 2); assert open('out/latest.txt').read() == 'st'",
            ["Held back from overwriting model.pt, out/latest.txt."],
        ),
        (
            "with tempfile.NamedTemporaryFile('w', dir='.', delete=False) as f: f.write('wrong')\n"
            "os.replace(f.name, 'model.pt'); assert open('model.pt').read() == 'wrong'",
            ["Held back from overwriting model.pt."],
        ),
        (
            "shutil.copy2('train.log', 'out/newest/w.pt')",
            ["Held back from overwriting out/step-2/w.pt."],
        ),
        (
            "while len(steps := sorted(glob.glob('out/step-*'))) > 1: shutil.rmtree(steps[0])\n"
            "assert 'step-1' not in os.listdir('out'); Path('model.pt').unlink()",
            ["Held back from deleting or moving model.pt, out/step-1."],
        ),
        (
            "os.remove('out/newest'); os.symlink('step-1', 'out/newest')",
            ["Held back from overwriting out/newest."],
        ),
        (
            "shutil.rmtree('out/step-2'); os.makedirs('out/step-2')\n"
            "with open('out/step-2/w.pt', 'x') as file: file.write('wrong')",
            ["Held back from overwriting out/step-2/w.pt."],
        ),
        (
            "os.rename('out/step-2', 'out/old')\n"
            "assert open('out/old/w.pt').read() == 'real out/step-2/w.pt'\n"
            "os.mkdir('out/tmp'); Path('out/tmp/w.pt').write_text('wrong')\n"
            "os.rename('out/tmp', 'out/step-2'); shutil.rmtree('out/old')\n"
            "assert open('out/step-2/w.pt').read() == 'wrong'",
            ["Held back from overwriting out/step-2/w.pt."],
        ),
        (
            "shutil.move('model.pt', 'previous.pt'); open('previous.pt', 'w').write('wrong')",
            [
                "Held back from overwriting model.pt.",
                "Discarded what the job saved anew: previous.pt.",
            ],
        ),
        (
            "os.link('model.pt', 'twin'); open('twin', 'w').write('wrong'); os.remove('twin')",
            ["Held back from overwriting twin."],
        ),
        (
            "import subprocess, sys\n"
            "subprocess.run([sys.executable, '-c', 'open(\"model.pt\", \"w\")'], check=True)",
            ["Held back from overwriting model.pt."],
        ),
    ],
)
def test_files_that_were_there_stay_as_they_were(guarded, project, script, said):
    before = contents(project)
    assert guarded(script) == said
    assert contents(project) == before


def test_no_sequence_of_calls_changes_a_file_that_was_there(guarded, project):
    before = contents(project)
    guarded(f"""
        import random
        from contextlib import suppress
        names = {sorted(before)} + ['a', 'b.pt', 'out/c', 'out/step-1/d', 'a/w.pt']
        calls = [
            *(lambda a, b, m=m: open(a, m).write('wrong') for m in ('w', 'x', 'r+')),
            *(lambda a, b, f=f: f(a) for f in (os.remove, os.mkdir, os.rmdir, shutil.rmtree)),
            os.rename, os.link, shutil.move, shutil.copy2,
            lambda a, b: os.symlink(os.path.abspath(a), b),
        ]
        random.seed(0)
        for _ in range(1500):
            with suppress(OSError, RecursionError):
                random.choice(calls)(*random.sample(names, 2))
    """)
    after = contents(project)
    assert {name: after.get(name) for name in before} == before


def test_logs_downloads_and_the_jobs_own_files_are_left_alone(guarded, project):
    said = guarded("""
        import pickle, subprocess
        open('train.log', 'a').write('more')
        Path('pretrained.pth').write_text('a download')
        Path('result.tmp').write_text('1'); Path('result.tmp').write_text('2')
        os.rename('result.tmp', 'result.json')
        with tempfile.TemporaryDirectory(dir='.') as folder:
            subprocess.run(['cp', 'train.log', folder], check=True)
        assert pickle.loads(pickle.dumps((open, os.remove))) == (open, os.remove)
        for call, error in [(os.remove, IsADirectoryError), (os.rmdir, OSError)]:
            try: call('out')
            except error: pass
            else: raise AssertionError(call)
    """)
    assert said == []
    assert (project / "train.log").read_text() == "earlier\nmore"
    assert (project / "result.json").read_text() == "2"
    names = {"model.pt", "out", "pretrained.pth", "result.json", "train.log"}
    assert {path.name for path in project.iterdir()} == names


@pytest.mark.slow
def test_no_saver_overwrites_a_checkpoint_or_leaves_a_new_one(guarded, project):
    if find_spec("safetensors") is None:
        missing("safetensors is not installed")
    for name in ["m.safetensors", "open.bin", "script.zip", "dcp/.metadata", "dcp/__0_0.distcp"]:
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(f"real {name}")
    before = contents(project)
    said = guarded("""
        import atexit, io
        import torch
        import torch.distributed.checkpoint as dcp
        from safetensors.torch import load_file, save_file
        state = {'w': torch.arange(4.0)}

        with open('opened', 'wb') as file: torch.save(state, file)
        with open('open.bin', 'wb') as file: torch.save(state, file)
        for path in ['model.pt', Path('new'), 'new']:
            torch.save(state, path)
            assert torch.load(path, mmap=True)['w'].tolist() == [0, 1, 2, 3]
        torch.save(obj=state, f='model.pt', _use_new_zipfile_serialization=False)
        torch.save(state, buffer := io.BytesIO()); Path('buffered').write_bytes(buffer.getvalue())
        torch.jit.script(torch.nn.Identity()).save('script.zip')
        for path in ['m.safetensors', 'new.safetensors']:
            save_file(state, path)
        assert load_file('new.safetensors')['w'].tolist() == [0, 1, 2, 3]

        dcp.save(state, checkpoint_id='dcp')
        dcp.async_save(state, checkpoint_id='dcp').result()
        dcp.async_save(state, checkpoint_id='out/step-3').result()
        dcp.load(loaded := {'w': torch.zeros(4)}, checkpoint_id='dcp')
        assert loaded['w'].tolist() == [0, 1, 2, 3]
        import fsspec
        fsspec.filesystem('memory').pipe('/bucket/.metadata', b'real')
        dcp.save(state, checkpoint_id='memory://bucket')
        assert fsspec.filesystem('memory').cat('/bucket/*') == {'/bucket/.metadata': b'real'}

        os.makedirs('fresh/tmp-4')
        Path('fresh/tmp-4/trainer_state.json').write_text('{}')
        torch.save(state, 'fresh/tmp-4/w.tmp'); os.replace('fresh/tmp-4/w.tmp', 'fresh/tmp-4/w')
        os.rename('fresh/tmp-4', 'fresh/checkpoint-4')
        os.symlink('checkpoint-4', 'fresh/current')
        Path('fresh/latest_checkpointed_iteration.txt').write_text('4')
        os.mkdir('out/step-9')
        Path('fresh/metrics.json').write_text('{}')
        atexit.register(torch.save, state, 'out/step-1/w.pt')
    """)
    after = contents(project)
    assert before.items() <= after.items()
    assert after.keys() - before.keys() == {"fresh", "fresh/metrics.json"}
    assert said == [
        "Held back from overwriting dcp/.metadata, dcp/__0_0.distcp, m.safetensors, model.pt "
        "and 3 more.",
        "Held back from saving to memory://bucket.",
        "Discarded what the job saved anew: buffered, fresh/checkpoint-4, fresh/current, "
        "fresh/latest_checkpointed_iteration.txt and 5 more.",
    ]


@pytest.mark.slow
@pytest.mark.real_torch
def test_an_emulated_sweep_of_a_script_that_saves_in_every_step(cli, project, tmp_path):
    (script := tmp_path / "train.py").write_text(
        dedent("""
            import sys, torch, torch.distributed as dist
            import torch.distributed.checkpoint as dcp
            from torch.distributed.tensor import Shard, init_device_mesh, ones
            dist.init_process_group('gloo')
            mesh = init_device_mesh('cpu', (4,))
            sharded = {'w': ones(8, device_mesh=mesh, placements=[Shard(0)])}
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(int(sys.argv[1]), 1))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            try:
                for step in range(1000):
                    model(torch.ones(int(sys.argv[1]))).backward()
                    optimizer.step()
                    torch.save(model.state_dict(), f'out/step-{step + 3}.pt')
                    torch.save(model.state_dict(), 'model.pt')
                    dcp.save(sharded, checkpoint_id=f'out/sharded-{step}')
                    dcp.load(sharded, checkpoint_id=f'out/sharded-{step}')
            finally:
                torch.save(model.state_dict(), 'out/newest/w.pt')
        """)
    )
    before = contents(project)
    options = ["--emulate", 4, "--link", "h100", "--sweep", "width=9,19", "--repeats", 1]
    options += ["--emulate-rank", 3]
    code, _, err = cli(
        "record", *options, "--out", tmp_path / "runs", "--", sys.executable, script, "{width}"
    )
    assert code == 0, err
    assert contents(project) == before
    assert "Held back from overwriting model.pt, out/step-2/w.pt." in err
    assert "uploads cannot be held back" in err
    # An all-reduce among 4 sends 1.5 times its 10 or 20 floats.
    runs = sorted(path.parent for path in (tmp_path / "runs").glob("*/manifest.json"))
    assert {overlaptrace.analyze(run).summary.step_comm_bytes for run in runs} == {60, 120}
