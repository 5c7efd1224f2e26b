"""Runs jevcompat, a conformance suite for servers of TypeSafe's API."""

from conftest import KEY
from jevcompat import report, runner

# The suite's recommendations that Fulmen does not follow, because it answers as H2O's server does.
DEPARTURES = {
    # `effort_used` and H2O's other fields have no `x_` prefix.
    "response.extensions",
    # An error's `detail` is a string, and a request without questions gets status 400.
    "errors.validation-shape",
}
# A refusal for the key has the right status, but its `detail` is a string too.
DEPARTURES_WITH_A_KEY = {"auth.missing", "auth.invalid"}

# The tiny model spends a token on nearly every character, and one question has 255 options.
CONTEXT = "16384"


def failures(result):
    return {requirement.id for requirement in result.results if requirement.status == "fail"}


def test_a_server_with_the_default_settings_conforms(serve):
    result = runner.run(serve("--context", CONTEXT))
    assert result.verdict == "conformant", report.terminal(result)
    # By default, a score's confidence is its top probability, as in H2O's server.
    assert failures(result) == DEPARTURES | {"confidence.formula"}, report.terminal(result)


def test_a_key_and_the_suites_formula_for_confidence_conform(serve):
    url = serve("--api-key", KEY, "--score-confidence", "spread")
    cases = {"auth", "choice-basic", "score-levels", "choice-ambiguous", "sdk-python"}
    result = runner.run(url, key=KEY, only=cases)
    passed = {requirement.id for requirement in result.results if requirement.status == "pass"}
    assert passed >= {"auth.bearer", "confidence.formula", "dropin.sdk-python"}, report.terminal(result)
    assert failures(result) == {"response.extensions"} | DEPARTURES_WITH_A_KEY, report.terminal(result)
    refusals = [exchange.status for exchange in result.exchanges if exchange.case.startswith("auth:")]
    assert refusals == [401, 401]
