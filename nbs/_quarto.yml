project:
  type: website
  output-dir: _docs

filters: [filters.lua]

format:
  html:
    theme: [cosmo, styles.scss]
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    html-table-processing: none
    grid:
      sidebar-width: 280px
      body-width: 900px
      margin-width: 200px

website:
  title: fastai_memrecover
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - text: Overview
        href: index.ipynb
      - section: Tutorials
        contents: "tutorials/*.ipynb"
      - guarantees.ipynb
      - auto: "0[7-9]_*.ipynb"
      - section: Reference
        contents:
          - reference.ipynb
          - auto: "0[0-6]_*.ipynb"
      - CHANGELOG.md
      - text: "---"
      - CONTRIBUTING.md
      - section: Internals
        contents:
          - section: Errors, state and devices
            contents: "1*.ipynb"
          - section: Recomputing and splitting
            contents: "2*.ipynb"
          - section: Planning and retrying
            contents: "3*.ipynb"
          - section: Working on a Learner
            contents: "4*.ipynb"
          - section: Half precision
            contents: "5*.ipynb"
          - section: Undoing an attempt
            contents: "6*.ipynb"
