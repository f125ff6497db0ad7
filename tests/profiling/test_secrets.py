"""A run folder can be published: it holds no value that could be a secret."""

import shlex
import sqlite3
import string
import sys
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

import overlaptrace
from overlaptrace.profiling.launch import nsight_reports
from overlaptrace.profiling.redaction import seem_to_hold_a_secret, shown_command, shown_values
from tests.conftest import ROOT
from tests.profiling.commands import manifest, trace_names

JOB = (sys.executable, ROOT / "tests/profiling/job.py", 6)
SHORT = ("--skip", 2, "--steps", 2)
PLACES = [
    "--wandb-key {}",
    "--hfToken {}",
    "--auth user:{}",
    "-H 'Authorization: Bearer {}'",
    """--config '{{"api_key": "{}"}}'""",
    "https://example.com/data?sig={}",
    "https://me:{}@example.com/data",
    "-c 'curl -u me:{} host'",
    "--innocent={}",
    "trainer.innocent={}",
    "-p{}",
    "{}==",
    "{}",
]


def holders(folder, secret):
    """The paths under `folder` with the secret in their name or their content."""
    return [
        path
        for path in folder.rglob("*")
        if secret in path.name or (path.is_file() and secret.encode() in path.read_bytes())
    ]


@given(
    st.sampled_from(PLACES),
    st.text(string.ascii_letters + string.digits + "+/", min_size=8, max_size=40),
)
def test_no_unknown_value_is_shown(place, secret):
    shown = shown_command(["python", *shlex.split(place.format(secret))])
    options = [word for word in shlex.split(place.replace("=", " ")) if word[0] in "-t"]
    assert {word.partition("=")[0] for word in shown} <= {"python", "***", *options}
    assert {word.partition("=")[2] for word in shown} <= {"", "***"}


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("/opt/bin/torchrun --nproc-per-node 8 train.py --lr=3e-4 fp16=true", None),
        ("python -m acme.train --fp16 -v -- --max-tokens 512", None),
        ("python train.py --model gpt2 absent.py", "python train.py --model *** ***"),
        (
            "python --pin 1234 --max-token 512 db.password=99",
            "python --pin *** --max-token *** db.password=***",
        ),
        (f"python a{'_' * 60}/b=1", "python ***"),
        ("python --password train.py --token a=1", "python --password *** --token ***"),
    ],
)
def test_what_cannot_be_a_secret_is_shown(tmp_path, monkeypatch, command, shown):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    expected = shown or command.removeprefix("/opt/bin/")
    assert shown_command(command.split()) == expected.split()


@pytest.mark.parametrize(
    "sweep",
    [
        "MB=1,25,0.5,1e-3,268435456,25MB",
        "MODE=default,max-autotune,reduce-overhead",
        "SHARDING=FULL_SHARD,SHARD_GRAD_OP",
        "SCHEDULE=1f1b,Interleaved1F1B,ZeroBubble",
        "DTYPE=bf16,float32,e4m3",
        "MODEL=meta-llama/Llama-3.1-8B,gpt2",
        "NCCL_ALGO=Ring,NVLSTree,^Tree",
        "MAX_TOKEN=512,4096",
        "FUSE_PASS=0,1",
    ],
)
def test_settings_keep_their_names(sweep):
    name, _, listed = sweep.partition("=")
    assert shown_values(name, listed.split(","), []) == listed.split(",")


@pytest.mark.parametrize(
    ("sweep", "command"),
    [
        ("HF_TOKEN=aaa,bbb", ""),
        ("dbPassword=123456,letmein", ""),
        ("X=hunter2,letmein", "--password {X}"),
        ("X=hunter2,letmein", "--api-key={X}"),
        ("X=none,hf_Qw3rTy7uIoP9asDfGh", ""),
        ("X=AKIAIOSFODNN7EXAMPLE,b", ""),
        ("X=9f86d081-884c-7d65-9a2f-eaa0c55ad015,b", ""),
        ("X=https://host/a?sig=abc,b", ""),
        ("X=from-the-env,b", ""),
        ("VLLM_PROXY=https://u:S3cretPw99@h,b", ""),
        ("DB_PWD=hunter2,swordfish", ""),
    ],
)
def test_a_sweep_that_could_hold_a_secret_is_numbered(monkeypatch, sweep, command):
    monkeypatch.setenv("MY_TOKEN", "from-the-env")
    name, _, listed = sweep.partition("=")
    assert shown_values(name, listed.split(","), command.split()) == ["hidden-1", "hidden-2"]


@pytest.mark.slow
def test_a_swept_secret_reaches_the_job_and_nothing_else(cli, tmp_path):
    shell = 'echo "$HF_TOKEN $0" >> seen; exec "$@"'
    sweep = ("--sweep", "HF_TOKEN=s3cr3t-one,s3cr3t-two", "--out", "out")
    job = ("sh", "-c", shell, "{HF_TOKEN}", *JOB, "--wandb-key", "s3cr3t-three")
    code, _, err = cli("record", *SHORT, *sweep, "--", *job)
    assert code == 0, err
    assert (tmp_path / "seen").read_text() == "s3cr3t-one s3cr3t-one\ns3cr3t-two s3cr3t-two\n"
    assert cli("report", "out", "-o", "out/page.html")[0] == 0
    assert manifest(tmp_path / "out/HF_TOKEN=hidden-2")["swept"] == {"HF_TOKEN": "hidden-2"}
    assert (holders(tmp_path / "out", "s3cr3t"), "s3cr3t" in err) == ([], False)
    assert "s3cr3t" not in cli("record", "--sweep", "HF_TOKEN=s3cr3t,", "--", "true")[2]


@pytest.mark.slow
def test_nsights_copy_of_the_environment_stays_out_of_the_run(cli, tmp_path, monkeypatch, nsys):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "private"))
    (tmp_path / "job.sh").write_text('export HF_TOKEN=s3cr3t-value\n"$@"\n')
    options = (*SHORT, "--profiler", "nsight", "--out", "run")
    code, _, err = cli("record", *options, "--", "sh", "job.sh", *JOB, "s3cr3t-word")
    assert code == 0, err
    assert (trace_names(tmp_path / "run"), holders(tmp_path / "run", "s3cr3t")) == (
        ["rank-0.sqlite"],
        [],
    )
    [report] = holders(tmp_path / "private", "s3cr3t")
    assert str(report) in err
    assert report.parent.stat().st_mode & 0o077 == 0
    assert overlaptrace.analyze(tmp_path / "run").summary.steps == 2


def test_an_ordinary_job_does_not_seem_to_hold_a_secret():
    variables = {
        "GPG_KEY": "A035C8C19219BA82",
        "SSH_AUTH_SOCK": "/",
        "TOKENIZERS_PARALLELISM": "false",
    }
    assert not seem_to_hold_a_secret(["python", "--tokenizer", "gpt2", "--max-tokens=9"], variables)
    assert seem_to_hold_a_secret(["-H", "Authorization: Bearer x"], {})
    assert seem_to_hold_a_secret([], {"DATABASE_URL": "postgres://me:pw@host"})


def test_with_no_secret_nsights_report_stays_in_the_run(tmp_path, monkeypatch):
    def export(nsys, report, path):
        with closing(sqlite3.connect(path, isolation_level=None)) as database:
            database.execute("CREATE TABLE StringIds (value TEXT)")
            database.execute("INSERT INTO StringIds VALUES (?)", ["LANG=C\0HOME=/home/a\0"])

    monkeypatch.setattr(nsight_reports, "export_sqlite", export)
    (report := tmp_path / "rank-0.nsys-rep").touch()
    nsight_reports.export_report("nsys", report, pytest.fail, has_secrets=False)
    assert sorted(path.name for path in tmp_path.iterdir()) == [report.name, "rank-0.sqlite"]
