"""Headway's public Python API: the names in `__all__`, described in docs/python.md. All else is internal."""

from headway.engine.async_engine import AsyncLLMEngine
from headway.engine.config import EngineConfig
from headway.engine.llm_engine import LLMEngine
from headway.engine.processing.chat_template import Chat
from headway.engine.processing.outputs import Logprob, RequestOutput
from headway.engine.processing.phases import PhaseTimes
from headway.engine.processing.pooling.params import EmbeddingOutput, PoolingParams, ScoreOutput
from headway.errors import (
    EngineUnavailableError,
    HeadwayError,
    InvalidRequestError,
    OverloadedError,
    RequestFailedError,
    StartupError,
)
from headway.sampling.params import SamplingParams, StructuredOutputs
from headway.scheduling.targets import SchedulingParams

__all__ = [
    "AsyncLLMEngine",
    "Chat",
    "EmbeddingOutput",
    "EngineConfig",
    "EngineUnavailableError",
    "HeadwayError",
    "InvalidRequestError",
    "LLMEngine",
    "Logprob",
    "OverloadedError",
    "PhaseTimes",
    "PoolingParams",
    "RequestFailedError",
    "RequestOutput",
    "SamplingParams",
    "SchedulingParams",
    "ScoreOutput",
    "StartupError",
    "StructuredOutputs",
]
