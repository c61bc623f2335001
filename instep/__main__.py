from instep._cli import main

main()
