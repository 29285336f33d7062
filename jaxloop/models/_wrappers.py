from jaxloop.models._wrapper import Wrapper as Wrapper
