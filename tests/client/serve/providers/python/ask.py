import json
import sys

from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

url, token, odd_key = sys.argv[1:]
api.set_provider_and_wait(OFREPProvider(url, headers_factory=lambda: {"Authorization": f"Bearer {token}"}))
client = api.get_client()
user = EvaluationContext("python", {"side": "a", "plan": {"name": "free"}})

for each in (
    client.get_string_details("banner", "default", user.merge(EvaluationContext(None, {"eligible": ["b"]}))),
    client.get_boolean_details("dark", False, user),
    client.get_integer_details("size", 0, user),
    client.get_string_details(odd_key, "default", user),
    client.get_string_details("unknown", "default", user),
    client.get_string_details("checkout", "default"),
):
    print(
        json.dumps([each.value, each.variant, each.error_code and each.error_code.value, each.flag_metadata])
    )
