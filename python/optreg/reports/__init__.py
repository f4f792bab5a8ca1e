"""Results as HTML reports, plots, comparative tables and exported files.

`document` assembles a report from the chapters that `model_pages`, `search_page` and
`summary_pages` build out of `blocks`. `plotting` chooses among the `*_plots` modules, which share
`plot_primitives`. Both dispatch on the type of a result.

Adaptive, implicit and normalized results are matched by their names in the lazy `optreg` namespace,
after the others, so that reporting a regression does not import those packages.
"""
