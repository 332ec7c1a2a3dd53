"""One instance of each tool format."""

from qspec_llm.chat import formats
from qspec_llm.chat.formats.generic import GenericFormat

HERMES, XML, LLAMA = formats.HermesFormat(), formats.QwenXmlFormat(), formats.LlamaFormat()
MISTRAL, MISTRAL_NAMED = formats.MistralFormat(), formats.MistralNamedFormat()
GEMMA, GRANITE, PHI = formats.GemmaFormat(), formats.GraniteFormat(), formats.PhiFormat()
APRIEL, FIREFUNCTION = formats.AprielFormat(), formats.FireFunctionFormat()
FUNCTIONARY, LFM, GENERIC = formats.FunctionaryFormat(), formats.LfmFormat(), GenericFormat()
ALL_FORMATS = (*formats.FORMATS, GENERIC)
