"""Callbacks on a class that has nothing to do with training."""

from callback_trainer import CallbackMixin, Skip, callback_wrapper


class Mailer(CallbackMixin):
    @callback_wrapper("send")
    def send(self, to, text):
        print(f"to {to}: {text}")
        return "sent"


class PoliteMailer(Mailer):
    callbacks = [("pre-send", lambda self, to: to.strip().lower())]

    def pre_send_callback(self, text):
        return f"{text} Kind regards."


def hold_back_tests(mailer, to):
    if to.startswith("test@"):
        raise Skip("held back")


mailer = PoliteMailer()
mailer.add_callback("pre-send", hold_back_tests)
print(mailer.send(" Sales@Example.com", "The parts have arrived."))
print(mailer.send("TEST@example.com", "Ping."))
print(mailer.describe_callbacks())
