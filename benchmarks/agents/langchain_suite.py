"""langchain-tests' standard suite for chat models, on both protocols. langchain_check.py runs it."""

import os

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from langchain_tests.integration_tests import ChatModelIntegrationTests

URL = os.environ["HEADWAY_URL"]
PARAMS = {"model": os.environ["HEADWAY_MODEL"], "api_key": os.environ["HEADWAY_KEY"], "max_retries": 0}
SAMPLING = {"temperature": 0, "max_tokens": 100}


class TestChatOpenAI(ChatModelIntegrationTests):
    chat_model_class = ChatOpenAI
    chat_model_params = PARAMS | SAMPLING | {"base_url": f"{URL}/v1", "stream_usage": True}
    model_override_value = PARAMS["model"]
    supports_json_mode = True
    supports_anthropic_inputs = False  # that test sends an image


class TestChatAnthropic(ChatModelIntegrationTests):
    chat_model_class = ChatAnthropic
    chat_model_params = PARAMS | SAMPLING | {"base_url": URL}
    model_override_value = PARAMS["model"]
    supports_anthropic_inputs = False
