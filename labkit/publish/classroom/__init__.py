"""`labkit class`: the learners' progress files, pooled into one page to project.

`searching` finds the files, `collecting` reads them, `pooling` adds them up, and `showing` writes the page.
"""

from labkit.publish.classroom.showing import show_class

__all__ = ["show_class"]
