"""VAGEN Classic's environments."""

from pkgutil import extend_path

from ferl._vagen.registry import CLASSIC

__path__ = extend_path(__path__, __name__)

REGISTERED_ENV = CLASSIC
