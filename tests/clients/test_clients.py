"""Tests a release build of the server with the real TypeSafe, OpenAI and Prometheus client libraries."""

import base64
import json

import httpx2
import jsonschema
import openai
import pytest
import typesafe_sdk as typesafe
from conftest import KEY, PHOTO, ROOT
from openapi_spec_validator import validate
from prometheus_client.openmetrics.parser import text_string_to_metric_families


@pytest.fixture(scope="module")
def url(serve):
    return serve("--api-key", KEY)


@pytest.fixture
def http(url):
    """Yields a plain HTTP client, whose responses are the reference for what the SDKs report."""
    with httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        yield client


def test_typesafe_sends_zstd_and_reads_every_answer(url, http):
    sent = []
    transport = httpx2.Client(event_hooks={"request": [sent.append]}, trust_env=False)
    client = typesafe.TypeSafeClient(api_key=KEY, base_url=url, http_client=transport)
    state = {"ticket": "I was charged twice. " * 60}
    questions = {
        "team": typesafe.Choice(instructions="Which team?", criteria={"billing": None, "other": "anything else"}),
        "late": typesafe.Noul(instructions="Is it late?"),
        "mood": typesafe.Score(instructions="How calm?", criteria=["upset", {"level": "calm"}]),
    }
    response = client.system_one(state=state, questions=questions)
    assert sent[0].headers["content-encoding"] == "zstd"

    raw_questions = {name: question.model_dump(exclude_none=True) for name, question in questions.items()}
    raw_questions["team"]["criteria"] = {"billing": None, "other": "anything else"}
    want = http.post("/v1/systemone", json={"state": state, "questions": raw_questions}).json()
    assert response.choices["team"].probabilities == want["answers"]["team"]["probabilities"]
    assert response.nouls["late"].noul == want["answers"]["late"]["noul"]
    assert response.scores["mood"].score == want["answers"]["mood"]["score"]
    assert response.usage.input_tokens == want["usage"]["input_tokens"] and response.request_id
    assert [model.name for model in client.models.list().models] == ["qwen3_5"]


def test_typesafe_gets_its_own_errors(url):
    client = typesafe.TypeSafeClient(api_key=KEY, base_url=url)
    late = {"q": typesafe.Noul(instructions="Late?")}
    with pytest.raises(typesafe.TypeSafeUnprocessableEntityError, match="maximum context length"):
        client.system_one(state="7" * 5000, questions=late)
    with pytest.raises(typesafe.TypeSafeAuthenticationError):
        typesafe.TypeSafeClient(api_key="wrong", base_url=url).system_one(state="x", questions=late)


def test_openai_asks_what_h2os_mapping_asks(url, http):
    client = openai.OpenAI(api_key=KEY, base_url=f"{url}/v1")
    [model] = [model.id for model in client.models.list()]
    levels = [{"label": "low"}, {"label": "high", "description": "today"}]
    decision = client.decisions.create(
        model=model,
        input=[
            {"role": "user", "content": "Late."},
            {"role": "user", "content": [{"text": "Help", "type": "input_text"}]},
        ],
        questions=[
            {"type": "predicate", "instructions": "Is it late?"},
            {"type": "choice", "name": "team", "instructions": "Who?", "choices": [{"value": "a"}, {"value": False}]},
            {"type": "choice", "instructions": "Which?", "choices": [{"value": "true"}, {"value": True}]},
            {"type": "score", "name": "urgency", "instructions": "How urgent?", "levels": levels},
        ],
    )
    parts = [{"type": "input_text", "text": "Late."}, {"text": "Help", "type": "input_text"}]
    questions = {
        "late": {"type": "noul", "instructions": "Is it late?"},
        "team": {"instructions": "Who?", "criteria": {"a": None, "false": None}},
        "clash": {"instructions": "Which?", "criteria": {"option_0": '"true"', "option_1": "true"}},
        "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "high: today"]},
    }
    state = {"messages": [{"role": "user", "content": [part]} for part in parts]}
    want = http.post("/v1/systemone", json={"state": state, "questions": questions}).json()

    type(decision).model_validate(decision.to_dict())
    late, team, clash, urgency = decision.answers
    assert [answer.name for answer in decision.answers] == [None, "team", None, "urgency"]
    assert late.probability == want["answers"]["late"]["noul"]
    for name, answer, values in (
        ("team", team, ["a", False]),
        ("clash", clash, ["true", True]),
        ("urgency", urgency, [0, 1]),
    ):
        expected_pairs = zip(values, want["answers"][name]["probabilities"].values(), strict=True)
        assert [(option.value, option.probability) for option in answer.probabilities] == list(expected_pairs)
    assert clash.choice == max(clash.probabilities, key=lambda option: option.probability).value
    assert decision.usage.total_tokens == want["usage"]["input_tokens"] + 4 and decision._request_id

    with pytest.raises(openai.BadRequestError, match="is not served") as refusal:
        client.decisions.create(model="other", input="x", questions=[{"type": "predicate", "instructions": "?"}])
    assert refusal.value.param == "model"
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(api_key="wrong", base_url=f"{url}/v1").models.list()


def test_the_openapi_document_is_valid_and_describes_real_traffic(http):
    document = http.get("/openapi.json").json()
    validate(document)
    body = json.loads((ROOT / "tests/fixtures/request.json").read_text())
    body |= {"debug": True, "kwargs": {"temperature": 2, "readout": {"orders": 2}}}
    openai_body = {"model": "qwen3_5", "input": "x", "questions": [{"type": "predicate", "instructions": "?"}]}
    for route, sent in (("/v1/systemone", body), ("/v1/decisions", openai_body)):
        operation = document["paths"][route]["post"]
        for value, part in (
            (sent, operation["requestBody"]),
            (http.post(route, json=sent).json(), operation["responses"]["200"]),
        ):
            jsonschema.validate(
                value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
            )


def test_prometheus_parses_the_metrics(http):
    http.post("/v1/systemone", json={"state": "x", "questions": {"q": {"type": "noul"}}})
    families = {family.name: family for family in text_string_to_metric_families(http.get("/metrics").text)}
    assert families["fulmen_ready"].samples[0].value == 1 and families["fulmen_tokens"].samples[0].value > 100


def test_typesafe_uploads_an_image_and_gets_transformers_box(url):
    sent = []
    transport = httpx2.Client(event_hooks={"request": [sent.append]}, trust_env=False)
    client = typesafe.TypeSafeClient(api_key=KEY, base_url=url, http_client=transport)
    questions = {
        "block": typesafe.Box(instructions="the block in `photo`"),
        "late": typesafe.Noul(instructions="Late?"),
    }
    response = client.system_one(state={"photo": typesafe.Image(PHOTO)}, questions=questions)
    assert sent[0].headers["content-type"].startswith("multipart/form-data")

    want = json.loads((ROOT / "tests/fixtures/qwen3_5/sightings.json").read_text())["box"]
    found = response.boxes["block"]
    assert [found.box.left, found.box.top, found.box.right, found.box.bottom] == want["edges"]
    assert found.confidence == pytest.approx(want["sureness"], abs=1e-4) and "late" in response.nouls


def test_openai_sends_an_image_as_h2os_mapping_places_it(url, http):
    client = openai.OpenAI(api_key=KEY, base_url=f"{url}/v1")
    uri = "data:image/png;base64," + base64.b64encode(PHOTO.read_bytes()).decode()
    text = "Look."
    parts = [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": uri, "detail": "low"}]
    questions = [{"type": "predicate", "instructions": "A block?"}]
    decision = client.decisions.create(model="qwen3_5", input=[{"role": "user", "content": parts}], questions=questions)

    state = {"messages": [{"role": "user", "content": [parts[0], {"type": "input_image", "image_index": 0}]}]}
    body = {"state": state, "images": [uri], "questions": {"q": {"type": "noul", "instructions": "A block?"}}}
    want = http.post("/v1/systemone", json=body).json()
    assert decision.answers[0].probability == want["answers"]["q"]["noul"] and want["usage"]["images"] == 1

    reasoned = {"kwargs": {"reasoning": {"max_tokens": 3}}}
    decision = client.decisions.create(model="qwen3_5", input=text, questions=questions, extra_body=reasoned)
    assert decision.usage.output_tokens_details.reasoning_tokens == 3 and len(decision.to_dict()["analysis"]) == 1
