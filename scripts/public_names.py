"""Shows the API reference the names that each package declares in its stub."""

import griffe


class PublicNames(griffe.Extension):
    """Stands in for `__all__`, which lazy_loader builds only at run time."""

    def on_package(self, *, pkg, **_):
        export_stub_names(pkg)


def export_stub_names(module):
    """Mark as public whatever this module's stub imports, and do so in those below."""
    for member in module.members.values():
        if member.is_alias:
            if not member.runtime:  # only the stub imports it
                member.public = True
        elif member.is_module:
            export_stub_names(member)
