from .loader.interface import UnorderedLoader
