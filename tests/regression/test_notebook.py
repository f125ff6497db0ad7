"""What a notebook shows for the results of `gate` and `compare`."""

from overlaptrace.model.gate_settings import GateSettings
from overlaptrace.model.warnings import TraceWarning
from overlaptrace.regression.compare import compare_results
from tests.regression.results import Step, gate, steady

SLOWER = Step(exposed=70, hidden=30, time=230)


def test_a_verdict_shows_its_reason_and_checks_with_names_as_text():
    html = gate(steady(name="main"), steady(SLOWER, name="<script>"))._repr_html_()
    assert "<h3>&lt;script&gt; against main: regression</h3>" in html
    assert "<script>" not in html
    for text in ("Overlap fell by 30.0 points", "Step time", "40.0 ms", "70.0 ms", "230 ms"):
        assert text in html


def test_a_comparison_shows_every_verdict_and_each_warning_once():
    warnings = [TraceWarning("ranks_missing", "Rank 1 is missing.")]
    base, *candidates = (
        steady(step, name=name, device=device, warnings=warnings)
        for name, step, device in (
            ("main", Step(), "H100"),
            ("same", Step(), "H100"),
            ("slow", SLOWER, "H100"),
            ("moved", Step(), "A100"),
        )
    )
    html = compare_results(base, candidates, GateSettings())._repr_html_()
    for name, verdict in (("same", "pass"), ("slow", "regression"), ("moved", "not judged")):
        assert f"<h3>{name} against main: {verdict}</h3>" in html
    assert html.count("<h4>checks</h4>") == 2
    assert html.count("Rank 1 is missing.") == 1
