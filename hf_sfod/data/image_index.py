"""Resolve the image paths in label files and split lists, which may come from another machine."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from urllib.parse import unquote

from hf_sfod.data.file_tree import is_layout_directory
from hf_sfod.data.files import File, normalize_name
from hf_sfod.errors import InputError

_UPLOAD_PREFIX = re.compile(r"(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio prepends this to an uploaded file.


def iterate_path_suffixes(path: str) -> Iterator[str]:
    """Yield `a/b/c`, `b/c` and `c` for the path `a/b/c`."""
    while path:
        yield path
        path = path.partition("/")[2]


def _filter_closest_matches(matches: list[File], path_suffix: str) -> list[File]:
    """For `a`, prefer `images/a.jpg` to `images/cam/a.jpg`, and then `images/a.jpg` to `images/A.jpg`."""
    depth = path_suffix.count("/") + 1
    direct_matches = [image for image in matches if all(map(is_layout_directory, image.name.split("/")[:-depth]))]
    matches = direct_matches or matches
    return [image for image in matches if path_suffix in image.name] or matches


class ImageIndex:
    """Looks up images by the longest matching path suffix, with or without the file extension."""

    def __init__(self, images: Iterable[File]) -> None:
        self._images_by_name = {image.name: image for image in images}

    @cached_property
    def _images_by_path_suffix(self) -> dict[str, list[File]]:
        images_by_path_suffix = defaultdict(list)
        for name, image in self._images_by_name.items():
            for path_suffix in iterate_path_suffixes(normalize_name(name)):
                images_by_path_suffix[path_suffix].append(image)
                images_by_path_suffix[path_suffix.rpartition(".")[0]].append(image)
        return images_by_path_suffix

    def find_image(self, path: str, base_directory: str, location: str) -> File | None:
        """Return the image that `path` refers to, or None. Raise `InputError` if several images match.

        Args:
            base_directory: The directory of the file that contains `path`.
            location: That file and its line, for the error message.
        """
        path = path.strip().replace("\\", "/")
        if image := self._images_by_name.get(posixpath.normpath(posixpath.join(base_directory, path))):
            return image
        for spelling in (path, unquote(path), _UPLOAD_PREFIX.sub("", unquote(path))):
            for path_suffix in iterate_path_suffixes(spelling):
                matches = self._images_by_path_suffix.get(normalize_name(path_suffix), [])
                if len(matches) > 1:
                    matches = _filter_closest_matches(matches, path_suffix)
                if len(matches) > 1:
                    raise InputError(
                        f"{location}: {path} matches both {matches[0].name} and {matches[1].name}. Write its full path."
                    )
                if matches:
                    return matches[0]
        return None
