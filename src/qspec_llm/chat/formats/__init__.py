"""The formats in which models write tool calls. To add one, subclass `ToolFormat` and list it."""

from qspec_llm.chat.formats.apriel import AprielFormat
from qspec_llm.chat.formats.base import ToolFormat
from qspec_llm.chat.formats.firefunction import FireFunctionFormat
from qspec_llm.chat.formats.functionary import FunctionaryFormat
from qspec_llm.chat.formats.gemma import GemmaFormat
from qspec_llm.chat.formats.granite import GraniteFormat
from qspec_llm.chat.formats.hermes import HermesFormat
from qspec_llm.chat.formats.lfm import LfmFormat
from qspec_llm.chat.formats.llama import LlamaFormat
from qspec_llm.chat.formats.mistral import MistralFormat
from qspec_llm.chat.formats.mistral_named import MistralNamedFormat
from qspec_llm.chat.formats.phi import PhiFormat
from qspec_llm.chat.formats.qwen_xml import QwenXmlFormat

FORMATS = (
    MistralNamedFormat(),
    MistralFormat(),
    GemmaFormat(),
    PhiFormat(),
    GraniteFormat(),
    AprielFormat(),
    QwenXmlFormat(),
    HermesFormat(),
    FunctionaryFormat(),
    FireFunctionFormat(),
    LfmFormat(),
    LlamaFormat(),
)
"""Where two formats share a tag, the one that asks for more comes first."""


def detect_format(prompts: str) -> ToolFormat | None:
    """Tells the format from rendered prompts that hold tools, calls and results."""
    return next((form for form in FORMATS if form.is_shown_in(prompts)), None)
