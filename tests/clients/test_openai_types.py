"""Sends requests that are drawn at random from the `openai` package's own types, so that a newer package tests what it
has added. The same requests, whole and damaged, check the OpenAPI document against the server's parser.
"""

import base64
import collections.abc
import copy
import random
import types
import typing

import httpx2
import jsonschema
import openai
import pytest
from conftest import KEY, PHOTO
from openai.types.decision_create_params import DecisionCreateParams
from typing_extensions import get_type_hints, is_typeddict

IMAGE_URL = "data:image/png;base64," + base64.b64encode(PHOTO.read_bytes()).decode()
REQUEST_COUNT = 150

# The keys whose text the manual says is ignored, or that only name something. All other text must reach the model.
IGNORED_KEYS = {"id", "prompt_cache_key", "safety_identifier"}


class RandomRequests:
    """Draws values of the package's types. Every free text is a word of its own, such as `w17`."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.word_count = 0
        # The fields of TypedDicts that have been met, and those that have been given a value.
        self.met = set()
        self.given = set()

    def request(self):
        return self.value(DecisionCreateParams, "") | {"model": "qwen3_5"}

    def word(self):
        self.word_count += 1
        return f"w{self.word_count}"

    def value(self, annotation, key):
        origin = typing.get_origin(annotation)
        arguments = typing.get_args(annotation)
        if is_typeddict(annotation):
            return self.typed_dict(annotation)
        if origin is typing.Required:
            return self.value(arguments[0], key)
        if origin in (typing.Union, types.UnionType):
            return self.value(self.random.choice(arguments), key)
        if origin is typing.Literal:
            return self.random.choice(arguments)
        if origin is collections.abc.Iterable:
            return self.list(arguments[0], key)
        if origin is dict:
            return {self.word(): self.value(arguments[1], key)}
        if annotation is str:
            return IMAGE_URL if key == "image_url" else self.word()
        simple_values = {bool: True, object: 10**30, types.NoneType: None}
        return simple_values[annotation]

    def list(self, annotation, key):
        items = [self.value(annotation, key) for _ in range(2)]
        if key == "choices" and items[0]["value"] == items[1]["value"]:
            items[1]["value"] = False
        return items

    def typed_dict(self, annotation):
        fields = list(get_type_hints(annotation, include_extras=True).items())
        self.random.shuffle(fields)
        value = {}
        for key, field in fields:
            self.met.add((annotation, key))
            if typing.get_origin(field) is typing.Required or self.random.random() < 0.7:
                self.given.add((annotation, key))
                value[key] = self.value(field, key)
        return value


def places(value):
    """Yields each value inside `value` as its container and its key there."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.fixture(scope="module")
def url(serve):
    return serve("--api-key", KEY, "--cache-mib", "0", "--max-images", "8")


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(api_key=KEY, base_url=f"{url}/v1", max_retries=0)


@pytest.fixture(scope="module")
def http(url):
    with httpx2.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def schema(http):
    components = http.get("/openapi.json").json()["components"]
    return jsonschema.Draft202012Validator({"$ref": "#/components/schemas/DecisionsRequest", "components": components})


def test_all_that_the_package_can_send_is_answered_and_fits_the_openapi_document(client, schema):
    requests = RandomRequests(seed=1)
    for _ in range(REQUEST_COUNT):
        request = requests.request()
        schema.validate(request)
        decision = client.decisions.create(**request)
        type(decision).model_validate(decision.to_dict(), strict=True)
        assert [answer.type for answer in decision.answers] == [question["type"] for question in request["questions"]]
    assert requests.given == requests.met


def test_no_text_is_dropped_unless_the_manual_says_so(client):
    requests = RandomRequests(seed=2)
    checked_keys = set()
    for _ in range(REQUEST_COUNT):
        request = requests.request()
        for container, key in places(request):
            text = container[key]
            if not isinstance(text, str) or not text.startswith("w"):
                continue
            kind = container.get("type") or container.get("role") if isinstance(container, dict) else None
            if (kind, key) in checked_keys:
                continue
            checked_keys.add((kind, key))
            before = client.decisions.create(**request).usage.input_tokens
            container[key] = text + " and more"
            after = client.decisions.create(**request).usage.input_tokens
            is_question_name = key == "name" and kind in ("predicate", "choice", "score")
            assert (after == before) == (key in IGNORED_KEYS or is_question_name), (kind, key)
    assert checked_keys >= {("function_call", "arguments"), ("refusal", "refusal"), ("system", "content")}


def test_a_damaged_request_that_the_openapi_document_refuses_gets_a_400_that_names_a_field(http, schema):
    requests = RandomRequests(seed=3)
    wrong_values = [None, 7, 1e30, 10**30, True, "other", [], {}, [7], {"type": "other"}]
    refused_count = 0
    for _ in range(2 * REQUEST_COUNT):
        request = requests.request()
        container, key = requests.random.choice(list(places(request)))
        if requests.random.random() < 0.3:
            del container[key]
        else:
            container[key] = copy.deepcopy(requests.random.choice(wrong_values))
        if not schema.is_valid(request):
            response = http.post("/v1/decisions", json=request)
            assert response.status_code == 400, request
            assert response.json()["error"]["param"], response.text
            refused_count += 1
    assert refused_count > REQUEST_COUNT
