"""Runs agents of pydantic-ai on the server, through each of its three classes for decision models."""

import json
from typing import Literal

import httpx2
import pytest
from conftest import KEY, PHOTO
from pydantic import BaseModel, Field
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.messages import ModelRequest, ModelResponse, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.openai_decisions import OpenAIDecisionsModel
from pydantic_ai.models.system_one import SystemOneModel
from pydantic_ai.models.typesafe import TypeSafeModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.providers.system_one import SystemOneProvider
from pydantic_ai.providers.typesafe import TypeSafeProvider


class Ticket(BaseModel):
    """Triage a support ticket."""

    team: Literal["billing", "shipping"] = Field(description="Who should reply?")
    late: float = Field(ge=0, le=1, description="Is something late?")


@pytest.fixture(scope="module")
def url(serve):
    return serve("--api-key", KEY, "--cache-mib", "0")


@pytest.fixture
def sent():
    """The HTTP requests that the test's models have sent."""
    return []


@pytest.fixture
def models(url, sent):
    async def record(request):
        sent.append(request)

    client = httpx2.AsyncClient(event_hooks={"request": [record]}, trust_env=False)
    openai = OpenAIProvider(base_url=f"{url}/v1", api_key=KEY, http_client=client)
    system_one = SystemOneProvider(base_url=url, api_key=KEY, http_client=client)
    typesafe = TypeSafeProvider(base_url=url, api_key=KEY, http_client=client)
    return {
        "openai": OpenAIDecisionsModel("qwen3_5", provider=openai),
        "system_one": SystemOneModel("qwen3_5", provider=system_one),
        "typesafe": TypeSafeModel("jev-latest", provider=typesafe),
    }


@pytest.mark.parametrize("model", ["openai", "system_one", "typesafe"])
def test_a_conversation_goes_on_for_three_turns_and_its_history_counts(models, model):
    agent = Agent(models[model], output_type=Ticket, system_prompt="You work for a shop.")
    history = []
    input_tokens = []
    probabilities = set()
    for _ in range(3):
        result = agent.run_sync("My parcel is late.", message_history=history)
        history = result.all_messages()
        input_tokens.append(result.response.usage.input_tokens)
        probabilities.add(result.output.late)
    assert input_tokens[0] < input_tokens[1] < input_tokens[2]
    assert len(probabilities) == 3


def test_a_tools_result_and_its_image_reach_the_model(models, sent):
    agent = Agent(models["openai"], output_type=Ticket)

    @agent.tool_plain
    def track() -> str:
        """Look up where the parcel is."""
        return "It is a week late."

    def answer_after(tool_result):
        history = [
            ModelRequest([UserPromptPart("Where is my parcel?")]),
            ModelResponse([ToolCallPart("track", {}, tool_call_id="call")]),
            ModelRequest([ToolReturnPart("track", tool_result, tool_call_id="call")]),
        ]
        return agent.run_sync(message_history=history).output.late

    photo = BinaryContent(PHOTO.read_bytes(), media_type="image/png")
    assert len({answer_after("Lost."), answer_after("Sent."), answer_after(["Sent.", photo])}) == 3
    items = json.loads(sent[-1].content)["input"]
    assert [item.get("type") for item in items] == [None, "function_call", "function_call_output"]


@pytest.mark.parametrize(
    ("model", "settings"),
    [("system_one", {"temperature": 2}), ("openai", {"extra_body": {"temperature": 2}})],
)
def test_a_temperature_is_applied(models, model, settings):
    agent = Agent(models[model], output_type=Ticket)
    plain = agent.run_sync("My parcel is late.").output.late
    tempered = agent.run_sync("My parcel is late.", model_settings=settings).output.late
    # A temperature of 2 halves the log of the odds.
    assert (tempered / (1 - tempered)) ** 2 == pytest.approx(plain / (1 - plain))
    assert tempered != pytest.approx(plain)
