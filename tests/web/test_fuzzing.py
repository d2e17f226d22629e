import pytest
import schemathesis
from hypothesis import Phase, given, settings, strategies
from schemathesis.checks import not_a_server_error

from outbox_relay import Admin
from outbox_relay.web import console_app
from tests.support.web import TOKEN, serving


@pytest.mark.filterwarnings("ignore")
def test_no_request_to_the_api_gets_a_5xx(outbox, receiver):
    receiver.respond = 500
    outbox.subscribe(name="0", max_attempts=1)  # the first id that is generated
    outbox.emit()
    outbox.deliver()
    with serving(console_app(Admin(**outbox.settings), "the-token")) as url:
        schema = schemathesis.openapi.from_url(f"{url}/api/openapi.json", headers=TOKEN)
        modes = [*schemathesis.GenerationMode]
        # `test` would send to whatever URL had been generated.
        operations = [o.ok() for o in schema.exclude(path_regex="/test$").get_all_operations()]
        for operation in sorted(operations, key=lambda o: o.method.upper() == "DELETE"):

            @settings(max_examples=12, phases=[Phase.generate])
            @given(strategies.one_of([operation.as_strategy(generation_mode=m) for m in modes]))
            def call(case):
                case.call_and_validate(headers=TOKEN, checks=[not_a_server_error])

            call()
    assert len(operations) > 25
